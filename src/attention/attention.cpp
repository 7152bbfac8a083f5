#include "headwise/attention.h"

#include "attention/run.h"
#include "core/fail.h"
#include "cpu/backend.h"

namespace headwise {

const Backend& backend_for(const Problem& problem) {
  std::string reasons;
  for (const Backend* backend : {&cpu::backend}) {
    const std::optional<std::string> reason = backend->refusal(problem);
    if (!reason) return *backend;
    reasons += std::string(" ") + backend->name + ": " + *reason + ".";
  }
  fail("no back end takes this call.", reasons);
}

void run_forward(const Backend& backend, const Call& call, const Outputs& outputs, const Context& context) {
  backend.forward(call.problem(), call.checked(outputs), context);
}

void run_backward(const Backend& backend, const Call& call, const Upstream& upstream, const Gradients& gradients,
                  const Context& context) {
  call.check(gradients);
  backend.backward(call.problem(), call.checked(upstream), gradients, context);
}

Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v, const Options& options) {
  return Call(q, k, &v, options).output_shape();
}

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const Outputs& outputs,
               const Options& options, const Context& context) {
  const Call call(q, k, &v, options);
  run_forward(backend_for(call.problem()), call, outputs, context);
}

void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v, const Upstream& upstream,
                        const Gradients& gradients, const Options& options, const Context& context) {
  const Call call(q, k, &v, options);
  run_backward(backend_for(call.problem()), call, upstream, gradients, context);
}

void attention_weights(const TensorView& q, const TensorView& k, const Outputs& outputs, const Options& options,
                       const Rows& rows, const Context& context) {
  const Call call(q, k, nullptr, options, rows);
  run_forward(backend_for(call.problem()), call, outputs, context);
}

void attention_weights_backward(const TensorView& q, const TensorView& k, const Upstream& upstream,
                                const Gradients& gradients, const Options& options, const Rows& rows,
                                const Context& context) {
  const Call call(q, k, nullptr, options, rows);
  run_backward(backend_for(call.problem()), call, upstream, gradients, context);
}

}  // namespace headwise
