// Turns a caller's arguments into what back ends take, or throws InvalidArgument.
#pragma once

#include "core/problem.h"
#include "headwise/attention.h"

namespace headwise {

/// A checked call. It refers to the caller's tensors, and to `rows`.
class Call {
 public:
  /// A null `v` asks for the weights of `rows`.
  Call(const TensorView& q, const TensorView& k, const TensorView* v, const Options& options, const Rows& rows = {});

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Dims& output_shape() const { return output_shape_; }
  [[nodiscard]] Dims lse_shape() const;
  [[nodiscard]] Dims statistics_shape() const;

  [[nodiscard]] ForwardResults checked(const Outputs& outputs) const;
  [[nodiscard]] BackwardInputs checked(const Upstream& upstream) const;
  void check(const Gradients& gradients) const;

 private:
  [[nodiscard]] Operand statistics_operand(const TensorView& statistics) const;

  Problem problem_;
  Dims output_shape_;
  Dims q_shape_, k_shape_, v_shape_, bias_shape_, sinks_shape_;
};

/// Checks `options` against the sizes that `problem` already has, and adds them to it.
void apply_options(const Options& options, Problem& problem);

}  // namespace headwise
