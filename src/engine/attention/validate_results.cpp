#include "engine/attention/validate.h"
#include "engine/core/element.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"

namespace headwise {
namespace {

/// `name` ends in that of the argument, whose shape is `shape`.
void check_gradient(std::string_view name, const std::optional<MutableTensorView>& gradient, const Operand& argument,
                    const Dims& shape) {
  if (!gradient) return;
  const std::string_view own = name.substr(name.rfind(' ') + 1);
  if (!argument) fail(name, " was asked for, but the call has no ", own);
  if (is_quantized(argument.dtype)) fail(name, " was asked for, but ", own, " is quantized, and has none");
  check_result(name, *gradient, shape);
}

}  // namespace

Dims CheckedCall::lse_shape() const { return leading(output_shape_, 1); }

Dims CheckedCall::statistics_shape() const { return joined(lse_shape(), {2}); }

Operand CheckedCall::statistics_operand(const TensorView& statistics) const {
  check_view("statistics", statistics);
  check_shape("statistics", statistics, statistics_shape());
  if (const DType type = compute_type(shared().q.dtype); statistics.dtype != type)
    fail<InvalidType>("statistics has type ", statistics.dtype, "; expected ", type);
  return result_operand(statistics, 3);
}

ForwardResults CheckedCall::checked(const Outputs& outputs) const {
  ForwardResults results;
  check_result("output", outputs.output, output_shape_);
  results.output = result_operand(outputs.output, 3);
  if (outputs.lse) {
    check_result("lse", *outputs.lse, lse_shape());
    results.lse = result_operand(*outputs.lse, 2);
  }
  if (outputs.statistics) {
    check_result("statistics", *outputs.statistics, statistics_shape());
    results.statistics = statistics_operand(*outputs.statistics);
  }
  return results;
}

BackwardInputs CheckedCall::checked(const Upstream& upstream) const {
  const auto operand = [&](std::string_view name, const TensorView& view, const Dims& shape, int inner_axes) {
    check_floating(name, view);
    check_shape(name, view, shape);
    return result_operand(view, inner_axes);
  };
  return {
      .output = operand("output", upstream.output, output_shape_, 3),
      .statistics = statistics_operand(upstream.statistics),
      .output_gradient = operand("output_gradient", upstream.output_gradient, output_shape_, 3),
      .lse_gradient =
          upstream.lse_gradient ? operand("lse_gradient", *upstream.lse_gradient, lse_shape(), 2) : Operand{},
  };
}

void CheckedCall::check(const Gradients& gradients) const {
  if (no_gradients_ != nullptr) fail(no_gradients_);
  check_gradient("the gradient of q", gradients.q, shared().q, q_shape_);
  check_gradient("the gradient of k", gradients.k, shared().k, k_shape_);
  check_gradient("the gradient of v", gradients.v, shared().v, v_shape_);
  check_gradient("the gradient of bias", gradients.bias, shared().bias, bias_shape_);
  check_gradient("the gradient of sinks", gradients.sinks, shared().sinks, sinks_shape_);
}

}  // namespace headwise
