#include "headwise/attention.h"

#include "engine/attention/run.h"

namespace headwise {

void run_forward(const Call& call, const Outputs& outputs, const Context& context, const Backend& backend) {
  Team team(context);
  backend.forward(call.problem(), call.checked(outputs), team);
}

void run_backward(const Call& call, const Upstream& upstream, const Gradients& gradients, const Context& context,
                  const Backend& backend) {
  call.check(gradients);
  Team team(context);
  backend.backward(call.problem(), call.checked(upstream), gradients, team);
}

Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v, const Options& options) {
  return Call(q, k, &v, options).output_shape();
}

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const Outputs& outputs,
               const Options& options, const Context& context) {
  const Call call(q, k, &v, options);
  CallMemory().reads(q, k, &v, options).writes(outputs);
  run_forward(call, outputs, context);
}

void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v, const Upstream& upstream,
                        const Gradients& gradients, const Options& options, const Context& context) {
  const Call call(q, k, &v, options);
  CallMemory().reads(q, k, &v, options).reads(upstream).writes(gradients);
  run_backward(call, upstream, gradients, context);
}

void attention_weights(const TensorView& q, const TensorView& k, const Outputs& outputs, const Options& options,
                       const Rows& rows, const Context& context) {
  const Call call(q, k, nullptr, options, rows);
  CallMemory().reads(q, k, nullptr, options).writes(outputs);
  run_forward(call, outputs, context);
}

void attention_weights_backward(const TensorView& q, const TensorView& k, const Upstream& upstream,
                                const Gradients& gradients, const Options& options, const Rows& rows,
                                const Context& context) {
  const Call call(q, k, nullptr, options, rows);
  CallMemory().reads(q, k, nullptr, options).reads(upstream).writes(gradients);
  run_backward(call, upstream, gradients, context);
}

}  // namespace headwise
