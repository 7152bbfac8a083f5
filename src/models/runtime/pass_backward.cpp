// Each operation's backward pass. One runs only if its node has weights, or an input that needs a gradient.
#include "models/runtime/pass.h"

namespace headwise::runtime {

Destination Pass::gradient_of(NodeId id) {
  if (!analysis_.nodes[id].needs_gradient) return {};
  PooledMatrix& gradient = gradients_[id];
  if (!gradient) return {gradient = acquire(id), false};
  if (gradient.is_shared()) {
    const PooledMatrix own = acquire(id);
    layers::copy(gradient, {own}, *team_);
    gradient = own;
  }
  return {gradient, true};
}

void Pass::pass_gradient(NodeId from, NodeId to) {
  if (!analysis_.nodes[to].needs_gradient) return;
  if (gradients_[to]) {
    layers::copy(gradients_[from], gradient_of(to), *team_);
  } else {
    gradients_[to] = gradients_[from];
  }
}

Destination Pass::weight_gradient(NodeId id, std::size_t index) const {
  if (sink_ == nullptr) return {};
  return {workload_.state.layout.matrix(sink_->batch.accumulator(sink_->accumulator), graph_.nodes[id].weights[index]),
          sink_->adds};
}

void Pass::differentiate_projection(NodeId id, std::size_t index, bool has_bias, const Matrix& x, const Matrix& dy,
                                    const Destination& dx) {
  const std::size_t first = has_bias ? 2 * index : index;
  // dW = xᵀ·dy, db = Σ dy, dx = dy·Wᵀ
  layers::multiply({.a = x,
                    .b = dy,
                    .transpose = layers::Transpose::left,
                    .c = weight_gradient(id, first),
                    .b_sums = has_bias ? weight_gradient(id, first + 1) : Destination{}},
                   *team_);
  layers::multiply({.a = dy, .b = weight(id, first), .transpose = layers::Transpose::right, .c = dx}, *team_);
}

void Pass::differentiate(NodeId id, const op::Embedding& /*embedding*/) {
  if (sink_ == nullptr) return;
  sink_->batch.record_lookups(id, sink_->first_position, gradients_[id], stream_of(id).ids.data(), length_of(id),
                              *team_);
}

void Pass::differentiate(NodeId id, const op::Positions& positions) {
  if (positions.learned && sink_ != nullptr) {
    sink_->batch.record_lookups(id, sink_->first_position, gradients_[id], nullptr, length_of(id), *team_);
  }
  pass_gradient(id, input_of(id));
}

void Pass::differentiate(NodeId id, const op::Attention& layer) {
  const NodeId keys = graph_.nodes[id].inputs.back();
  const Saved& saved = saved_[id];
  const auto like_queries = [&](const Matrix& matrix) { return by_heads(matrix, id, layer.heads); };
  const auto like_keys = [&](const Matrix& matrix) { return by_heads(matrix, keys, layer.kv_heads); };
  const PooledMatrix dheads = acquire(id, saved.heads.columns);
  differentiate_projection(id, 3, layer.use_bias, saved.heads, gradients_[id], {dheads});
  // A residual shares this gradient with the input, whose own can now be added to it in place.
  gradients_[id] = {};
  if (micro_batch_.on_heads_gradient)
    micro_batch_.on_heads_gradient(id, like_queries(saved.heads), like_queries(dheads));

  const PooledMatrix dq = acquire(id, saved.q.columns);
  const PooledMatrix dk = acquire(keys, saved.k.columns);
  const PooledMatrix dv = acquire(keys, saved.v.columns);
  attention_backward(like_queries(saved.q), like_keys(saved.k), like_keys(saved.v),
                     {like_queries(saved.heads), like_queries(saved.statistics), like_queries(dheads)},
                     {like_queries(dq), like_keys(dk), like_keys(dv)}, attention_options(id, layer), team_->context());
  const auto unproject = [&](std::size_t index, NodeId from, const Matrix& dy) {
    if (layer.rope && index < 2)
      layers::rotate(dy, workload_.sinusoids(id), length_of(from), Rotation::inverse, *team_);
    differentiate_projection(id, index, layer.use_bias, values_[from], dy, gradient_of(from));
  };
  unproject(0, input_of(id), dq);
  unproject(1, keys, dk);
  unproject(2, keys, dv);
}

void Pass::differentiate(NodeId id, const op::LayerNorm& /*norm*/) {
  layers::normalize_backward({values_[input_of(id)], saved_[id].statistics, weight(id, 0)}, gradients_[id],
                             gradient_of(input_of(id)), weight_gradient(id, 0), weight_gradient(id, 1), *team_);
}

void Pass::differentiate(NodeId id, const op::Dense& dense) {
  differentiate_projection(id, 0, dense.use_bias, values_[input_of(id)], gradients_[id], gradient_of(input_of(id)));
}

void Pass::differentiate(NodeId id, Activation function) {
  const NodeId x = input_of(id);
  const bool in_place = !gradients_[x] && !gradients_[id].is_shared();
  const Destination dx = in_place ? Destination{gradients_[x] = gradients_[id]} : gradient_of(x);
  layers::activate_backward(function, values_[x], values_[id], gradients_[id], dx, *team_);
}

void Pass::differentiate(NodeId id, const op::Dropout& dropout) {
  if (dropout.rate == 0) {
    pass_gradient(id, input_of(id));
  } else {
    layers::drop(dropout_of(id, dropout.rate), gradients_[id], gradient_of(input_of(id)), *team_);
  }
}

void Pass::differentiate(NodeId id, const op::Add& /*add*/) {
  for (const NodeId input : graph_.nodes[id].inputs) pass_gradient(id, input);
}

void Pass::differentiate(NodeId id, op::Pooling pooling) {
  const NodeId x = input_of(id);
  layers::pool_backward(pooling, values_[x], present(x), values_[id], gradients_[id], gradient_of(x), *team_);
}

void Pass::differentiate(NodeId id, const op::Flatten& /*flatten*/) {
  layers::reshape(gradients_[id], gradient_of(input_of(id)), *team_);
}

}  // namespace headwise::runtime
