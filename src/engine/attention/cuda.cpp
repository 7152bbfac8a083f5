// Only a program that calls these needs the CUDA library.
#include "headwise/cuda.h"

#include "engine/attention/validate.h"
#include "engine/attention/validate_memory.h"
#include "engine/cuda/library.h"

namespace headwise::cuda {
namespace {

const TensorView* values_of(const Inputs& inputs) { return inputs.v ? &*inputs.v : nullptr; }

Call checked(const Inputs& inputs) {
  return {inputs.q, inputs.k, values_of(inputs), inputs.options, inputs.rows, {.on_device = true}};
}

std::size_t run(const Inputs& inputs, const Outputs& outputs, const Launch& launch, Mode mode) {
  const Call call = checked(inputs);
  return headwise_cuda_library()->forward(call.problem(), call.checked(outputs), launch, mode);
}

std::size_t run(const Inputs& inputs, const Upstream& upstream, const Gradients& gradients, const Launch& launch,
                Mode mode) {
  const Call call = checked(inputs);
  call.check(gradients);
  return headwise_cuda_library()->backward(call.problem(), call.checked(upstream), gradients, launch, mode);
}

}  // namespace

std::size_t forward_workspace(const Inputs& inputs, const Outputs& outputs, const Launch& launch) {
  return run(inputs, outputs, launch, Mode::measure);
}

std::size_t backward_workspace(const Inputs& inputs, const Upstream& upstream, const Gradients& gradients,
                               const Launch& launch) {
  return run(inputs, upstream, gradients, launch, Mode::measure);
}

void forward(const Inputs& inputs, const Outputs& outputs, const Launch& launch) {
  CallMemory().reads(inputs.q, inputs.k, values_of(inputs), inputs.options).writes(outputs);
  run(inputs, outputs, launch, Mode::run);
}

void backward(const Inputs& inputs, const Upstream& upstream, const Gradients& gradients, const Launch& launch) {
  CallMemory().reads(inputs.q, inputs.k, values_of(inputs), inputs.options).reads(upstream).writes(gradients);
  run(inputs, upstream, gradients, launch, Mode::run);
}

}  // namespace headwise::cuda
