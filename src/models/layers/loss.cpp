#include "models/layers/loss.h"

#include <algorithm>
#include <cmath>

namespace headwise::layers {
namespace {

/// As in Keras, a probability is kept this far from 0 and 1 before its logarithm is taken.
constexpr float min_probability = 1e-7F;

struct RowScore {
  float loss = 0;
  float correct = 0;
};

struct Row {
  const float* predicted;
  const float* targets;
  float* gradient;
  Index columns;
  float weight;

  [[nodiscard]] Index largest(const float* values) const { return std::max_element(values, values + columns) - values; }
};

/// −target·log(p), whose slope in p is added to `slope`.
float log_loss(float p, float target, float& slope) {
  if (p > min_probability) slope -= target / p;
  return -target * std::log(std::max(p, min_probability));
}

/// With logits, the gradient holds weight · softmax already. `label` is the class, if there are no targets.
RowScore cross_entropy(const Row& row, Index label, bool from_logits, float log_sum) {
  RowScore result;
  const auto add_class = [&](Index column, float target) {
    float slope = from_logits ? -target : 0;
    result.loss +=
        from_logits ? target * (log_sum - row.predicted[column]) : log_loss(row.predicted[column], target, slope);
    row.gradient[column] += row.weight * slope;
  };
  if (!from_logits) std::fill_n(row.gradient, row.columns, 0.0F);
  if (row.targets == nullptr) {
    add_class(label, 1);
  } else {
    label = row.largest(row.targets);
    float total = 0;
    for (Index column = 0; column < row.columns; ++column) total += row.targets[column];
    for (Index column = 0; column < row.columns; ++column) {
      row.gradient[column] *= total;
      if (row.targets[column] != 0) add_class(column, row.targets[column]);
    }
  }
  result.correct = row.largest(row.predicted) == label ? 1 : 0;
  return result;
}

/// `term(predicted, target, slope)` scores one column.
template <class Term>
RowScore mean_over_columns(const Row& row, const Term& term) {
  const double share = 1 / static_cast<double>(row.columns);
  double loss = 0;
  double correct = 0;
  for (Index column = 0; column < row.columns; ++column) {
    float slope = 0;  // NOLINT(misc-const-correctness): the term writes it
    const RowScore one = term(row.predicted[column], row.targets[column], slope);
    loss += one.loss;
    correct += one.correct;
    row.gradient[column] = slope * row.weight * static_cast<float>(share);
  }
  return {static_cast<float>(loss * share), static_cast<float>(correct * share)};
}

RowScore binary_from_logit(float x, float target, float& slope) {
  const float small = std::exp(-std::abs(x));
  slope = (x < 0 ? small : 1) / (1 + small) - target;
  return {std::max(x, 0.0F) - x * target + std::log1p(small), (x > 0) == (target > 0.5F) ? 1.0F : 0.0F};
}

RowScore binary_from_probability(float p, float target, float& slope) {
  float opposite_slope = 0;
  const float loss = log_loss(p, target, slope) + log_loss(1 - p, 1 - target, opposite_slope);
  slope -= opposite_slope;
  return {loss, (p > 0.5F) == (target > 0.5F) ? 1.0F : 0.0F};
}

RowScore squared_error(float x, float target, float& slope) {
  slope = 2 * (x - target);
  return {(x - target) * (x - target), 0};
}

/// As Keras finds it: the largest of several targets, or else a single one, rounded.
Index class_of(const Scoring& scoring, Index row) {
  if (scoring.loss == Loss::sparse_categorical_crossentropy) return scoring.classes[row];
  const float* targets = scoring.targets.row(row);
  if (scoring.targets.columns == 1) return targets[0] > 0.5F ? 1 : 0;
  return std::max_element(targets, targets + scoring.targets.columns) - targets;
}

}  // namespace

LossTotals score(const Scoring& scoring, float weight, const Matrix& gradient, const Matrix& scratch, Team& team) {
  const Matrix& predicted = scoring.predicted;
  const bool over_classes = scoring.loss <= Loss::categorical_crossentropy;
  const bool sparse = scoring.loss == Loss::sparse_categorical_crossentropy;
  const auto counts = [&](Index row) { return scoring.present == nullptr || scoring.present[row]; };
  const auto score_row = [&](Index index) {
    const Row row{predicted.row(index), sparse ? nullptr : scoring.targets.row(index), gradient.row(index),
                  predicted.columns, weight};
    if (over_classes)
      return cross_entropy(row, sparse ? scoring.classes[index] : 0, scoring.from_logits, *scratch.row(index));
    if (scoring.loss == Loss::mean_squared_error) return mean_over_columns(row, squared_error);
    return mean_over_columns(row, scoring.from_logits ? binary_from_logit : binary_from_probability);
  };
  for_each_block(predicted, 2 * exponential_cost, team, [&](Range rows) {
    if (over_classes && scoring.from_logits) {
      kernels().softmax(predicted.slice(rows), gradient.slice(rows), weight, scratch.slice(rows));
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (!counts(row)) {
        std::fill_n(gradient.row(row), gradient.columns, 0.0F);
        continue;
      }
      RowScore result = score_row(row);
      if (scoring.class_weights != nullptr) {
        const float factor = scoring.class_weights[class_of(scoring, row)];
        result.loss *= factor;
        for (Index column = 0; column < gradient.columns; ++column) gradient.row(row)[column] *= factor;
      }
      scratch.row(row)[0] = result.loss;
      scratch.row(row)[1] = result.correct;
    }
  });
  LossTotals totals;
  for (Index row = 0; row < predicted.rows; ++row) {
    if (counts(row)) totals += {scratch.row(row)[0], scratch.row(row)[1], 1};
  }
  return totals;
}

}  // namespace headwise::layers
