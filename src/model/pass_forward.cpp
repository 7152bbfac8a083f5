// Each operation's forward pass.
#include "model/pass.h"

namespace headwise::model {

cpu::DensePlan Pass::projection(NodeId id, std::size_t index, bool has_bias, const Matrix& x, const Matrix& y) const {
  const std::size_t first = has_bias ? 2 * index : index;
  return {.a = x, .b = weight(id, first), .c = {y}, .bias = has_bias ? weight(id, first + 1) : Matrix{}};
}

void Pass::compute(NodeId id, const op::Embedding& /*embedding*/) {
  nn::embed(weight(id, 0), stream_of(id).ids.data(), values_[id] = lend(id), *team_);
}

void Pass::compute(NodeId id, const op::Positions& positions) {
  const Matrix table = positions.learned ? weight(id, 0) : setting_.sinusoids(id);
  nn::add_positions(values_[input_of(id)], table, length_of(id), values_[id] = lend(id), *team_);
}

void Pass::compute(NodeId id, const op::Attention& layer) {
  const NodeId keys = graph_.nodes[id].inputs.back();
  const auto project = [&](std::size_t index, NodeId from, Index columns) {
    const Loan result = lend(from, columns);
    nn::multiply(projection(id, index, layer.use_bias, values_[from], result), *team_);
    if (layer.rope && index < 2) nn::rotate(result, setting_.sinusoids(id), length_of(from), nn::Turn::forward, *team_);
    return result;
  };
  Kept& kept = kept_[id];
  kept.q = project(0, input_of(id), layer.heads * layer.key_dim);
  kept.k = project(1, keys, layer.kv_heads * layer.key_dim);
  kept.v = project(2, keys, layer.kv_heads * layer.value_dim);
  kept.heads = lend(id, layer.heads * layer.value_dim);
  Outputs outputs{by_heads(kept.heads, id, layer.heads)};
  if (purpose_ == Purpose::differentiate) {
    outputs.statistics = by_heads(kept.statistics = lend(id, 2 * layer.heads), id, layer.heads);
  }
  const TensorView q = by_heads(kept.q, id, layer.heads);
  const TensorView k = by_heads(kept.k, keys, layer.kv_heads);
  attention(q, k, by_heads(kept.v, keys, layer.kv_heads), outputs, attention_options(id, layer), team_->context());
  if (part_.probe != nullptr) {
    part_.probe->attended(id, {by_heads(values_[input_of(id)], id, 1), by_heads(values_[keys], keys, 1), q, k});
  }
  nn::multiply(projection(id, 3, layer.use_bias, kept.heads, values_[id] = lend(id)), *team_);
}

void Pass::normalize(NodeId id, const Matrix& first_term, const Matrix& second_term) {
  kept_[id].statistics = lend(id, 2);
  nn::normalize({values_[input_of(id)], kept_[id].statistics, weight(id, 0)}, first_term, second_term, weight(id, 1),
                std::get<op::LayerNorm>(graph_.nodes[id].operation).epsilon, values_[id] = lend(id), *team_);
}

void Pass::compute(NodeId id, const op::LayerNorm& /*norm*/) { normalize(id, {}, {}); }

void Pass::compute(NodeId id, const op::Dense& dense) {
  cpu::DensePlan plan = projection(id, 0, dense.use_bias, values_[input_of(id)], values_[id] = lend(id));
  if (anatomy_.nodes[id].computes_next) {
    plan.activation = std::get<Activation>(graph_.nodes[id + 1].operation);
    const bool slope_needs_input = plan.activation == Activation::gelu || plan.activation == Activation::swish;
    const bool keeps_input =
        anatomy_.nodes[id].readers > 1 || (slope_needs_input && purpose_ == Purpose::differentiate);
    plan.activated = values_[id + 1] = keeps_input ? lend(id) : values_[id];
  }
  nn::multiply(plan, *team_);
}

void Pass::compute(NodeId id, Activation function) {
  nn::activate(function, values_[input_of(id)], values_[id] = lend(id), *team_);
}

void Pass::compute(NodeId id, const op::Dropout& dropout) {
  if (purpose_ != Purpose::differentiate || dropout.rate == 0) {
    values_[id] = values_[input_of(id)];
    return;
  }
  nn::drop(dropout_of(id, dropout.rate), values_[input_of(id)], {values_[id] = lend(id)}, *team_);
}

void Pass::compute(NodeId id, const op::Add& /*add*/) {
  const Matrix& first = values_[input_of(id)];
  const Matrix& second = values_[graph_.nodes[id].inputs[1]];
  values_[id] = lend(id);
  if (anatomy_.nodes[id].computes_next) {
    normalize(id + 1, first, second);
  } else {
    nn::add(first, second, values_[id], *team_);
  }
}

void Pass::compute(NodeId id, op::Pooling pooling) {
  nn::pool(pooling, values_[input_of(id)], present(input_of(id)), values_[id] = lend(id), *team_);
}

void Pass::compute(NodeId id, const op::Flatten& /*flatten*/) {
  nn::reshape(values_[input_of(id)], {values_[id] = lend(id)}, *team_);
}

}  // namespace headwise::model
