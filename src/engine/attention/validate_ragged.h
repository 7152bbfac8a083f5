#pragma once

#include "engine/attention/validate.h"
#include "engine/core/ragged.h"
#include "headwise/varlen.h"

namespace headwise {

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

}  // namespace headwise
