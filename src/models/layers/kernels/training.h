// The entry points that layers/kernel_table.h describes, and the loop over a padded row that they share.
#pragma once

#include "engine/cpu/kernels/simd/convert.h"
#include "models/layers/kernel_table.h"

namespace headwise::layers::HEADWISE_ISA {

using namespace cpu::HEADWISE_ISA;
using cpu::Strided;

void dense(const DensePlan& plan, Worker& worker);
void activate(Activation function, Matrix x, Matrix y, Range columns);
void activate_backward(Activation function, Matrix x, Matrix y, Matrix dy, Destination dx);
void softmax(Matrix x, Matrix y, float factor, Matrix log_sums);
void add(const float* a, const float* b, float* sum, Index count);
void drop(const Dropout& dropout, Matrix x, Destination y);
void normalize(const Norm& norm, Matrix first_term, Matrix second_term, Matrix shift, float epsilon, Matrix y);
void normalize_backward(const Norm& norm, Matrix dy, Destination dx);
void norm_weight_gradients(const Norm& norm, Matrix dy, Range columns, Destination dscale, Destination dshift);
double sum_and_square(float* total, const float* const* others, Index other_count, Index offset, Index count);
void update(const UpdateStep& step, float* parameters, const float* gradients, float* first, float* second,
            Index count);

inline constexpr Index float_lanes = lanes<float>;

/// Calls `body(column, inside)` for each vector of `columns`. `inside(value, other)` puts `other` in the lanes past
/// the end, and costs nothing on a whole vector.
template <class Body>
HEADWISE_INLINE void for_each_vector(Range columns, const Body& body) {
  Index column = columns.begin;
  for (; column + float_lanes <= columns.end; column += float_lanes) {
    body(column, [](Floats value, float = 0) HEADWISE_LAMBDA { return value; });
  }
  if (column == columns.end) return;
  const auto used = lane_numbers<float>() < static_cast<float>(columns.end - column);
  body(column, [&](Floats value, float other = 0) HEADWISE_LAMBDA { return used ? value : splat(other); });
}

HEADWISE_INLINE void store_or_add(float* destination, bool adds, Floats value) {
  store(destination, adds ? load(destination) + value : value);
}

}  // namespace headwise::layers::HEADWISE_ISA
