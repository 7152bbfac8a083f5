#include "headwise/varlen.h"

#include "engine/attention/run.h"

namespace headwise {

void run_forward(const RaggedCall& call, const Outputs& outputs, const Context& context) {
  Team team(context);
  cpu::forward(call.problem(), call.checked(outputs), team);
}

void run_backward(const RaggedCall& call, const Upstream& upstream, const Gradients& gradients,
                  const Context& context) {
  call.check(gradients);
  Team team(context);
  cpu::backward(call.problem(), call.checked(upstream), gradients, team);
}

Dims varlen_attention_shape(const TensorView& q, const TensorView& k, const TensorView& v, const Sequences& sequences,
                            const Options& options) {
  return RaggedCall(q, k, v, sequences, options).output_shape();
}

void varlen_attention(const TensorView& q, const TensorView& k, const TensorView& v, const Sequences& sequences,
                      const Outputs& outputs, const Options& options, const Context& context) {
  const RaggedCall call(q, k, v, sequences, options);
  CallMemory().reads(q, k, &v, options).reads(sequences).writes(outputs);
  run_forward(call, outputs, context);
}

void varlen_attention_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                               const Sequences& sequences, const Upstream& upstream, const Gradients& gradients,
                               const Options& options, const Context& context) {
  const RaggedCall call(q, k, v, sequences, options);
  CallMemory().reads(q, k, &v, options).reads(sequences).reads(upstream).writes(gradients);
  run_backward(call, upstream, gradients, context);
}

}  // namespace headwise
