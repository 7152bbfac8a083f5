// Turns a caller's arguments into what back ends take, or throws InvalidArgument.
#pragma once

#include <vector>

#include "engine/core/ragged.h"
#include "headwise/varlen.h"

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

/// Checks a call's results and gradients against its inputs. Dense and ragged calls differ only in their operands'
/// axes.
class CheckedCall {
 public:
  [[nodiscard]] const Dims& output_shape() const { return output_shape_; }
  [[nodiscard]] Dims lse_shape() const;
  [[nodiscard]] Dims statistics_shape() const;

  [[nodiscard]] ForwardResults checked(const Outputs& outputs) const;
  [[nodiscard]] BackwardInputs checked(const Upstream& upstream) const;
  void check(const Gradients& gradients) const;

 protected:
  Dims output_shape_;
  Dims q_shape_, k_shape_, v_shape_, bias_shape_, sinks_shape_;
  /// The error for asking for gradients, if the call has none.
  const char* no_gradients_ = nullptr;

 private:
  /// The types and the options.
  [[nodiscard]] virtual const Problem& shared() const = 0;
  /// A result as the back end addresses it. `inner_axes` counts the heads, the rows and any columns.
  [[nodiscard]] virtual Operand result_operand(const TensorView& view, int inner_axes) const = 0;
  [[nodiscard]] Operand statistics_operand(const TensorView& statistics) const;
};

/// A checked call. It refers to the caller's tensors, and to `rows`.
class Call : public CheckedCall {
 public:
  /// A null `v` asks for the weights of `rows`.
  Call(const TensorView& q, const TensorView& k, const TensorView* v, const Options& options, const Rows& rows = {},
       const Placement& placement = {});

  [[nodiscard]] const Problem& problem() const { return problem_; }

 protected:
  Problem problem_;

 private:
  [[nodiscard]] const Problem& shared() const override { return problem_; }
  [[nodiscard]] Operand result_operand(const TensorView& view, int inner_axes) const override;
};

/// A call whose keys are the rows of k and v that `key_rows` lists. They are read in place, as pages of one key.
class GatheredCall final : public Call {
 public:
  GatheredCall(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& key_rows,
               const Options& options);
  GatheredCall(const GatheredCall&) = delete;
  GatheredCall& operator=(const GatheredCall&) = delete;

 private:
  /// A copy, which no other thread can change.
  std::vector<Index> rows_;
};

/// As Call, for varlen_attention. The operands that it gives are [heads, tokens, columns].
class RaggedCall final : public CheckedCall {
 public:
  RaggedCall(const TensorView& q, const TensorView& k, const TensorView& v, const Sequences& sequences,
             const Options& options);

  [[nodiscard]] const RaggedProblem& problem() const { return problem_; }

 private:
  [[nodiscard]] const Problem& shared() const override { return problem_.whole; }
  [[nodiscard]] Operand result_operand(const TensorView& view, int inner_axes) const override;
  void place_keys_in_rows(const Sequences& sequences, const Options& options);
  void place_keys_in_pages(const TensorView& block_table, const Options& options);

  RaggedProblem problem_;
};

void check_head_size(std::string_view name, const TensorView& view);
void check_same_head_size(const TensorView& k, const TensorView& q);
/// Also makes the checks of `check_view`.
void check_integers(std::string_view name, const TensorView& view);

/// Checks `options` against the sizes that `problem` already has, and adds them to it.
void apply_options(const Options& options, const Placement& placement, Problem& problem);

}  // namespace headwise
