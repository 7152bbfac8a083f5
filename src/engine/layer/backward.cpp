#include "engine/attention/run.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"
#include "engine/layer/state.h"

namespace headwise {
namespace {

constexpr std::size_t output_index = 3;

/// The query, key and value projections' inputs, and the gradients that each of them adds to.
struct Wiring {
  std::array<const TensorView*, 3> inputs;
  std::array<const std::optional<MutableTensorView>*, 3> gradients;

  Wiring(const LayerInputs& given, const LayerGradients& wanted) : inputs{&given.x}, gradients{&wanted.x} {
    inputs[1] = given.context ? &*given.context : inputs[0];
    inputs[2] = given.value ? &*given.value : inputs[1];
    gradients[1] = given.context ? &wanted.context : gradients[0];
    gradients[2] = given.value ? &wanted.value : gradients[1];
    if (wanted.context && !given.context) fail("the gradient of context was asked for, but the call has no context");
    if (wanted.value && !given.value) fail("the gradient of value was asked for, but the call has no value");
  }
};

void check_arguments(const MultiHeadAttention& layer, const LayerTape::State& tape, const Wiring& wiring,
                     const TensorView& output_gradient, const LayerGradients& gradients) {
  const std::array<std::string, 4> names{"x", "context", "value", "output_gradient"};
  const std::array projected{&tape.q, &tape.k, &tape.v, &tape.attended};
  for (std::size_t index = 0; index < names.size(); ++index) {
    const Dims shape = layer.weight_shape(static_cast<Projection>(index));
    const bool is_output = index == output_index;
    const TensorView& tokens = is_output ? output_gradient : *wiring.inputs.at(index);
    check_floating(names.at(index), tokens);
    check_shape(names.at(index), tokens,
                joined(leading(projected.at(index)->view().shape, 1), {shape[is_output ? 1 : 0]}));
    if (!is_output) {
      if (const auto& gradient = *wiring.gradients.at(index))
        check_result("the gradient of " + names.at(index), *gradient, tokens.shape);
    }
    if (const auto& gradient = gradients.weights.at(index)) check_result("a weight's gradient", *gradient, shape);
    if (const auto& gradient = gradients.biases.at(index)) {
      if (!layer.config().use_bias) fail("a bias's gradient was asked for, but the layer has no biases");
      check_result("a bias's gradient", *gradient, {shape[1]});
    }
  }
}

}  // namespace

void MultiHeadAttention::backward(const LayerInputs& inputs, const LayerTape& tape, const TensorView& output_gradient,
                                  const LayerGradients& gradients, const Options& options,
                                  const Context& context) const {
  if (!tape.state_ || tape.state_->owner != state_->id) fail("tape was not written by this layer's forward pass");
  const LayerTape::State& pass = *tape.state_;
  const LayerSizes& sizes = state_->sizes;
  const DType type = config().dtype;
  const Wiring wiring(inputs, gradients);
  check_arguments(*this, pass, wiring, output_gradient, gradients);
  const TensorView values = split_heads(pass.v, sizes.kv_heads);
  const Call call(split_heads(pass.q, sizes.heads), split_heads(pass.k, sizes.kv_heads), &values, options);

  // The gradients of the projected q, k and v. One that nothing needs has no tokens.
  std::array<Tensor, 3> projected;
  Gradients inner{.bias = gradients.bias, .sinks = gradients.sinks};
  for (std::size_t index = 0; index < projected.size(); ++index) {
    const bool needed = *wiring.gradients.at(index) || gradients.weights.at(index) || gradients.biases.at(index);
    projected.at(index) =
        Tensor(type, needed ? std::array{&pass.q, &pass.k, &pass.v}.at(index)->view().shape : Dims{0, 1});
    if (needed)
      *std::array{&inner.q, &inner.k, &inner.v}.at(index) =
          split_heads(projected.at(index), index == 0 ? sizes.heads : sizes.kv_heads);
  }
  call.check(inner);

  Team team(context);
  const auto parameter_gradients = [&](std::size_t index, const TensorView& input, const TensorView& gradient) {
    if (const auto& weight = gradients.weights.at(index)) weight_gradient(input, gradient, *weight, type, team);
    if (const auto& bias = gradients.biases.at(index)) cpu::sum_to(*bias, gradient, team);
  };
  parameter_gradients(output_index, pass.attended.view(), output_gradient);
  if (!inner.q && !inner.k && !inner.v && !inner.bias && !inner.sinks) return;

  const Tensor attended_gradient = Tensor::zeros(type, pass.attended.view().shape);
  pass.projections[Projection::output].add_input_gradient(output_gradient, attended_gradient.view(), team);
  run_backward(call,
               {.output = split_heads(pass.attended, sizes.heads),
                .statistics = pass.statistics.view(),
                .output_gradient = split_heads(attended_gradient, sizes.heads)},
               inner, context);
  if (const auto& rotary = config().rotary) {
    rotate_queries_and_keys(call.problem(), *rotary, projected[0], projected[1], 0, Rotation::inverse, team);
  }

  // Projections that read the same input are neighbours, and add their terms to one total.
  Tensor total;
  for (std::size_t index = 0; index < projected.size(); ++index) {
    parameter_gradients(index, *wiring.inputs.at(index), projected.at(index).view());
    const std::optional<MutableTensorView>& gradient = *wiring.gradients.at(index);
    if (!gradient) continue;
    if (index == 0 || wiring.gradients.at(index - 1) != &gradient) total = Tensor::zeros(type, gradient->shape);
    pass.projections.all.at(index).add_input_gradient(projected.at(index).view(), total.view(), team);
    if (index == 2 || wiring.gradients.at(index + 1) != &gradient) cpu::copy_to(*gradient, total.view(), team);
  }
}

}  // namespace headwise
