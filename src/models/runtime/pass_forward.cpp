// Each operation's forward pass.
#include <algorithm>
#include <cmath>

#include "models/runtime/pass.h"

namespace headwise::runtime {
namespace {

Matrix from_row(const Matrix& matrix, Index first, Index rows) { return {matrix.row(first), rows, matrix.columns}; }

}  // namespace

layers::DensePlan Pass::projection(NodeId id, std::size_t index, bool has_bias, const Matrix& x,
                                   const Matrix& y) const {
  const std::size_t first = has_bias ? 2 * index : index;
  return {.a = x, .b = weight(id, first), .c = {y}, .bias = has_bias ? weight(id, first + 1) : Matrix{}};
}

void Pass::compute(NodeId id, const op::Embedding& /*embedding*/) {
  layers::embed(weight(id, 0), stream_of(id).ids.data(), values_[id] = acquire(id), *team_);
}

void Pass::compute(NodeId id, const op::Positions& positions) {
  const Matrix table = positions.learned ? weight(id, 0) : workload_.sinusoids(id);
  layers::add_positions(values_[input_of(id)], from_row(table, first_position(id), length_of(id)), length_of(id),
                        values_[id] = acquire(id), *team_);
}

// Not the engine's MultiHeadAttention: that packs its weights and allocates, which makes a small step 1.8 times as
// long.
void Pass::compute(NodeId id, const op::Attention& layer) {
  const NodeId keys = graph_.nodes[id].inputs.back();
  const auto project = [&](std::size_t index, NodeId from, const Matrix& result) {
    layers::multiply(projection(id, index, layer.use_bias, values_[from], result), *team_);
    if (!layer.rope || index == 2) return;
    const Matrix sinusoids = from_row(workload_.sinusoids(id), first_position(from), length_of(from));
    layers::rotate(result, sinusoids, length_of(from), Rotation::forward, *team_);
  };
  Saved& saved = saved_[id];
  project(0, input_of(id), saved.q = acquire(input_of(id), layer.heads * layer.key_dim));
  const auto project_keys = [&](std::size_t index, Index size, PooledMatrix& kept) {
    const PooledMatrix added = acquire(keys, layer.kv_heads * size);
    project(index, keys, added);
    if (mode_ == Mode::generate && is_on_output_stream(keys)) {
      append_to_cache(keys, added, kept);
    } else {
      kept = added;
    }
  };
  if (micro_batch_.cached == 0 || is_on_output_stream(keys)) {
    project_keys(1, layer.key_dim, saved.k);
    project_keys(2, layer.value_dim, saved.v);
  }
  saved.heads = acquire(id, layer.heads * layer.value_dim);
  Outputs outputs{by_heads(saved.heads, id, layer.heads)};
  if (mode_ == Mode::differentiate) {
    outputs.statistics = by_heads(saved.statistics = acquire(id, 2 * layer.heads), id, layer.heads);
  }
  const TensorView q = by_heads(saved.q, id, layer.heads);
  TensorView k = by_heads(saved.k, keys, layer.kv_heads);
  TensorView v = by_heads(saved.v, keys, layer.kv_heads);
  k.shape[-2] = v.shape[-2] = first_position(keys) + length_of(keys);
  k.strides[0] = spacing_of(keys) * saved.k.stride();
  v.strides[0] = spacing_of(keys) * saved.v.stride();
  attention(q, k, v, outputs, attention_options(id, layer), team_->context());
  replace_heads(id, outputs.output);
  if (micro_batch_.on_attention) {
    micro_batch_.on_attention(
        id, {by_heads(values_[input_of(id)], id, 1), by_heads(values_[keys], keys, 1), q, k, v, outputs.output});
  }
  layers::multiply(projection(id, 3, layer.use_bias, saved.heads, values_[id] = acquire(id)), *team_);
}

void Pass::append_to_cache(NodeId keys, const Matrix& added, PooledMatrix& cache) {
  if (micro_batch_.cached == 0) cache = acquire(keys, added.columns);
  for (Index sample = 0; sample < count(); ++sample) {
    std::copy_n(added.row(sample * length_of(keys)), length_of(keys) * added.stride(),
                cache.row(sample * spacing_of(keys) + micro_batch_.cached));
  }
}

void Pass::replace_heads(NodeId id, const MutableTensorView& heads) const {
  const auto& replaced = workload_.state.replaced_heads;
  for (Index sample = 0; sample < count(); ++sample) {
    const auto found = replaced.find({id, micro_batch_.samples[sample]});
    if (found == replaced.end()) continue;
    const auto& [shape, values] = found->second;
    for (Index head = 0; head < shape[0]; ++head) {
      for (Index row = 0; row < smaller(shape[1], heads.shape[2]); ++row) {
        const float* from = values.data() + (head * shape[1] + row) * shape[2];
        float* to = static_cast<float*>(heads.data) + sample * heads.strides[0] + head * heads.strides[1] +
                    row * heads.strides[2];
        std::transform(from, from + shape[2], to, to, [](float x, float own) { return std::isnan(x) ? own : x; });
      }
    }
  }
}

void Pass::normalize(NodeId id, const Matrix& first_term, const Matrix& second_term) {
  saved_[id].statistics = acquire(id, 2);
  layers::normalize({values_[input_of(id)], saved_[id].statistics, weight(id, 0)}, first_term, second_term,
                    weight(id, 1), std::get<op::LayerNorm>(graph_.nodes[id].operation).epsilon,
                    values_[id] = acquire(id), *team_);
}

void Pass::compute(NodeId id, const op::LayerNorm& /*norm*/) { normalize(id, {}, {}); }

void Pass::compute(NodeId id, const op::Dense& dense) {
  layers::DensePlan plan = projection(id, 0, dense.use_bias, values_[input_of(id)], values_[id] = acquire(id));
  if (analysis_.nodes[id].computes_next) {
    plan.activation = std::get<Activation>(graph_.nodes[id + 1].operation);
    const bool slope_needs_input = plan.activation == Activation::gelu || plan.activation == Activation::swish;
    const bool keeps_input = analysis_.nodes[id].readers > 1 || (slope_needs_input && mode_ == Mode::differentiate);
    plan.activated = values_[id + 1] = keeps_input ? acquire(id) : values_[id];
  }
  layers::multiply(plan, *team_);
}

void Pass::compute(NodeId id, Activation function) {
  layers::activate(function, values_[input_of(id)], values_[id] = acquire(id), *team_);
}

void Pass::compute(NodeId id, const op::Dropout& dropout) {
  if (mode_ != Mode::differentiate || dropout.rate == 0) {
    values_[id] = values_[input_of(id)];
    return;
  }
  layers::drop(dropout_of(id, dropout.rate), values_[input_of(id)], {values_[id] = acquire(id)}, *team_);
}

void Pass::compute(NodeId id, const op::Add& /*add*/) {
  const Matrix& first = values_[input_of(id)];
  const Matrix& second = values_[graph_.nodes[id].inputs[1]];
  values_[id] = acquire(id);
  if (analysis_.nodes[id].computes_next) {
    normalize(id + 1, first, second);
  } else {
    layers::add(first, second, values_[id], *team_);
  }
}

void Pass::compute(NodeId id, op::Pooling pooling) {
  layers::pool(pooling, values_[input_of(id)], present(input_of(id)), values_[id] = acquire(id), *team_);
}

void Pass::compute(NodeId id, const op::Flatten& /*flatten*/) {
  layers::reshape(values_[input_of(id)], {values_[id] = acquire(id)}, *team_);
}

}  // namespace headwise::runtime
