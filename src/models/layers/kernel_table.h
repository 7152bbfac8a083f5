// What the trainer's kernels take. They work on float32 matrices that Headwise itself lays out.
#pragma once

#include "engine/core/worker.h"
#include "engine/cpu/plans.h"
#include "models/layers/settings.h"

namespace headwise::layers {

/// Rows start on cache lines, padded_stride(columns) apart. Kernels read and write whole vectors, and keep the
/// padding zero.
struct Matrix {
  float* data = nullptr;
  Index rows = 0;
  Index columns = 0;

  [[nodiscard]] HEADWISE_INLINE Index stride() const { return cpu::padded_stride<float>(columns); }
  [[nodiscard]] HEADWISE_INLINE float* row(Index index) const { return data + index * stride(); }
  /// With the padding.
  [[nodiscard]] HEADWISE_INLINE Index size() const { return rows * stride(); }
  /// An absent matrix stays absent.
  [[nodiscard]] HEADWISE_INLINE Matrix slice(Range range) const {
    return data == nullptr ? Matrix{} : Matrix{row(range.begin), range.size(), columns};
  }
};

/// Where a result goes: in place of what is there, or added to it.
struct Destination : Matrix {
  bool adds = false;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a slice must keep `adds`
  [[nodiscard]] HEADWISE_INLINE Destination slice(Range range) const { return {Matrix::slice(range), adds}; }
};

enum class Transpose : std::uint8_t { neither, left, right };

/// c = a·b, with one factor perhaps transposed. A task is a block of c.
struct DensePlan {
  Matrix a, b;
  Transpose transpose = Transpose::neither;
  Destination c;
  /// One row, added to every row of c.
  Matrix bias = {};
  /// One row: the sum of b's rows. With a transposed, that is the gradient of a bias.
  Destination b_sums = {};
  /// `activated` gets the activation of c, and may be c. Not softmax.
  Activation activation = Activation::linear;
  Matrix activated = {};
  Index block_rows = 0, block_columns = 0;
};

/// y = (x − mean) / √(variance + epsilon) · scale + shift, along each row.
struct Norm {
  Matrix x;
  /// Two columns, kept for the backward pass: each row's mean, and the reciprocal of its deviation.
  Matrix moments;
  Matrix scale;
};

/// One step on a run of parameters. The gradient is multiplied by `gradient_scale`, and has `l2` · parameter added.
struct UpdateStep {
  float gradient_scale, l2;
  /// What the parameter is multiplied by first.
  float shrink;
  float rate, beta_1, beta_2;
  /// What the gradient and its square count for in the moments.
  float first_share, second_share;
  /// What the root of Adam's second moment is multiplied by.
  float correction;
  float epsilon;
};

/// Counts of floats are rounded up to whole vectors.
struct TrainingKernels {
  void (*dense)(const DensePlan&, Worker&);
  /// Not softmax. `columns` begins on a vector.
  void (*activate)(Activation, Matrix x, Matrix y, Range columns);
  /// gelu and swish read x, and the others y.
  void (*activate_backward)(Activation, Matrix x, Matrix y, Matrix dy, Destination dx);
  /// y = factor · softmax(x). Column 0 of `log_sums`, if present, gets each row's log-sum-exp.
  void (*softmax)(Matrix x, Matrix y, float factor, Matrix log_sums);
  void (*add)(const float* a, const float* b, float* sum, Index count);
  /// Row i has the pattern of the dropout's query `first_query + i`.
  void (*drop)(const Dropout&, Matrix x, Destination y);
  /// If the terms are present, their sum is first written to norm.x.
  void (*normalize)(const Norm&, Matrix first_term, Matrix second_term, Matrix shift, float epsilon, Matrix y);
  void (*normalize_backward)(const Norm&, Matrix dy, Destination dx);
  void (*norm_weight_gradients)(const Norm&, Matrix dy, Range columns, Destination dscale, Destination dshift);
  /// Adds `others` to `total` in order, from `offset` on, and returns the sum of the result's squares.
  double (*sum_and_square)(float* total, const float* const* others, Index other_count, Index offset, Index count);
  /// Adam, or SGD with momentum beta_1 if `second` is null.
  void (*update)(const UpdateStep&, float* parameters, const float* gradients, float* first, float* second,
                 Index count);
};

/// Those of the instruction set that the engine uses.
[[nodiscard]] const TrainingKernels& kernels();

}  // namespace headwise::layers
