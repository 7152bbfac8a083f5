// Random numbers that are the same with every compiler, which <random>'s distributions are not.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "engine/core/dropout.h"
#include "engine/core/watch.h"
#include "headwise/tensor.h"

namespace headwise {

class Random {
 public:
  explicit Random(std::uint64_t seed) : counter_(mix_bits(seed)) {}

  std::uint64_t bits() { return mix_bits(counter_ += 0x9e3779b97f4a7c15U); }

  /// In [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11U) * 0x1p-53; }

  /// In [0, count).
  Index below(Index count) { return static_cast<Index>(bits() % static_cast<std::uint64_t>(count)); }

 private:
  std::uint64_t counter_;
};

/// Fills the rows of a float32 matrix from [−limit, limit).
inline void fill_uniform(const MutableTensorView& matrix, double limit, Random& random, Watch& watch) {
  for (Index row = 0; row < matrix.shape[0]; ++row) {
    std::generate_n(static_cast<float*>(matrix.data) + row * matrix.strides[0], matrix.shape[1],
                    [&] { return static_cast<float>((2 * random.uniform() - 1) * limit); });
    watch.advance(matrix.shape[1]);
  }
}

inline double glorot_limit(const Dims& shape) { return std::sqrt(6 / static_cast<double>(shape[0] + shape[1])); }

}  // namespace headwise
