// Turns a caller's arguments into what back ends take, or throws InvalidArgument.
#pragma once

#include "engine/core/problem.h"
#include "headwise/attention.h"

namespace headwise {

/// Where a call's tensors lie.
struct Placement {
  /// They may be a block of a longer sequence. Only the mask and the bias are then cut to fit; the other options
  /// describe the whole.
  Index queries_before = 0;
  Index keys_before = 0;
  Index keys_after = 0;
  /// In a GPU's memory, so that their values cannot be checked without waiting for it.
  bool on_device = false;
};

/// A checked call. It refers to the caller's tensors, and to `rows`.
class Call {
 public:
  /// A null `v` asks for the weights of `rows`.
  Call(const TensorView& q, const TensorView& k, const TensorView* v, const Options& options, const Rows& rows = {},
       const Placement& placement = {});

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Dims& output_shape() const { return output_shape_; }
  [[nodiscard]] Dims lse_shape() const;
  [[nodiscard]] Dims statistics_shape() const;

  [[nodiscard]] ForwardResults checked(const Outputs& outputs) const;
  [[nodiscard]] BackwardInputs checked(const Upstream& upstream) const;
  void check(const Gradients& gradients) const;

 private:
  friend class GatheredCall;

  [[nodiscard]] Operand statistics_operand(const TensorView& statistics) const;

  Problem problem_;
  Dims output_shape_;
  Dims q_shape_, k_shape_, v_shape_, bias_shape_, sinks_shape_;
};

void check_head_size(std::string_view name, const TensorView& view);
void check_same_head_size(const TensorView& k, const TensorView& q);
void check_integers(std::string_view name, const TensorView& view);
void check_statistics(const TensorView& statistics, const Dims& shape, const Problem& problem);
/// `name` ends in that of the argument, whose shape is `shape`.
void check_gradient(std::string_view name, const std::optional<MutableTensorView>& gradient, const Operand& argument,
                    const Dims& shape);

/// Checks `options` against the sizes that `problem` already has, and adds them to it.
void apply_options(const Options& options, const Placement& placement, Problem& problem);

}  // namespace headwise
