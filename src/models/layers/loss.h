#pragma once

#include <cstdint>

#include "models/layers/matrix_ops.h"
#include "models/layers/settings.h"

namespace headwise::layers {

/// Sums over rows. A row's loss and accuracy are means over its columns where each column has its own.
struct LossTotals {
  double loss = 0;
  double correct = 0;
  Index rows = 0;

  LossTotals& operator+=(const LossTotals& other) {
    loss += other.loss;
    correct += other.correct;
    rows += other.rows;
    return *this;
  }
};

struct Scoring {
  Loss loss;
  /// Whether a cross-entropy gets logits, and not probabilities.
  bool from_logits;
  Matrix predicted;
  /// The labels: a class for each row, or a matrix like `predicted`.
  const std::int32_t* classes;
  Matrix targets;
  /// The rows that count. Null means all.
  const bool* present;
  /// For each class, the factor on the loss of a row that has it as its label. Null means 1.
  const float* class_weights = nullptr;
};

/// Writes the gradient of `weight` times the summed loss. `scratch` has two columns, and a row for each row.
[[nodiscard]] LossTotals score(const Scoring& scoring, float weight, const Matrix& gradient, const Matrix& scratch,
                               Team& team);

}  // namespace headwise::layers
