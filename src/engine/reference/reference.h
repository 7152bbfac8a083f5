#pragma once

#include <vector>

#include "engine/core/backend.h"

namespace headwise::reference {

/// Every intermediate of one query's attention, in float64.
struct Row {
  /// q·k, or 0 where the key is hidden.
  std::vector<double> products;
  /// scale·q·k, after the soft cap.
  std::vector<double> capped;
  /// With the bias and ALiBi added; −∞ where the key is hidden.
  std::vector<double> scores;
  /// Both include the sink.
  double maximum = 0;
  double sum = 0;
  std::vector<double> exponentials;
  std::vector<double> softmax;
  /// What dropout multiplies each weight by.
  std::vector<double> dropout;
  double sink_weight = 0;
};

[[nodiscard]] Row compute_row(const Problem& problem, Index entry, Index head, Index query);

/// The formulas, one number at a time. It shares nothing with the kernels but the dropout generator.
extern const Backend backend;

// The steps of a layer one by one, in float64, for people who follow them by hand.

/// result = x·weight + bias, for matrices. `bias` is one row, or null.
void project(const TensorView& x, const TensorView& weight, const TensorView* bias, const MutableTensorView& result);

/// Writes q·k, the scores and exp(score − maximum) as [3, heads, queries, keys], for a problem with no batch.
/// Hidden keys get 0, −∞ and 0.
void trace(const Problem& problem, const MutableTensorView& steps);

}  // namespace headwise::reference
