// Tensors for tests.
#pragma once

#include <cmath>
#include <deque>
#include <functional>
#include <limits>
#include <memory_resource>
#include <vector>

#include "engine/layer/random.h"
#include "headwise/headwise.h"

namespace headwise::test {

using Values = std::vector<double>;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

double normal(Random& random);

/// Owns tensors. Each has an allocation of its exact size, so a sanitizer sees any step outside it.
class Arrays {
 public:
  /// Contiguous, and filled by repeating `values`.
  MutableTensorView filled(DType dtype, const Dims& shape, const Values& values = {not_a_number});
  MutableTensorView normal(DType dtype, const Dims& shape, Random& random, double deviation = 1);

  /// With axes permuted, stepped over, padded or reversed at random. The gaps hold NaN, and so does the tensor.
  MutableTensorView scrambled(DType dtype, const Dims& shape, Random& random);

 private:
  MutableTensorView scrambled_blocks(DType kind, const Dims& shape, Random& random);

  /// From the default resource, which the GPU tests replace.
  std::deque<std::pmr::vector<std::byte>> memory_;
};

/// Blocks are quantized from the values.
void fill(const MutableTensorView& view, const std::function<double(Index index)>& value);

Values values_of(const TensorView& view);

/// Replaces each element x with `change(x, row, column)`.
void alter(const MutableTensorView& view, const std::function<double(double x, Index row, Index column)>& change);

/// ‖actual − expected‖ / max(‖expected‖, floor), or ∞ if they differ in where they are NaN or infinite.
double relative_error(const Values& actual, const Values& expected, double floor = 1e-30);

/// The largest relative error of any run of `columns`.
double worst_row_error(const Values& actual, const Values& expected, Index columns);

bool same_bits(const Values& first, const Values& second);

/// The message of the InvalidArgument that `action` throws, or a note that it threw none.
std::string error_of(const std::function<void()>& action);

}  // namespace headwise::test
