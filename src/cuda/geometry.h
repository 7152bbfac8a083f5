// The sizes of the tiles. Each kernel stays within 255 registers, and the 99 KB of shared memory of sm_86.
#pragma once

#include "core/problem.h"

namespace headwise::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_warps = 4;
inline constexpr int block_threads = block_warps * warp_size;
/// The rows of one mma. A warp holds one or two such stacks.
inline constexpr int stack_rows = 16;
inline constexpr int block_rows = block_warps * stack_rows;

/// The head size that the tile kernels pad to, or 0 if the problem is one for the plain kernels.
inline int padded_size(const Problem& problem) {
  const Index size = larger(problem.head_size, problem.value_size);
  if (!problem.v || size > (problem.q.dtype == DType::float32 ? 128 : 256)) return 0;
  return size <= 64 ? 64 : size <= 128 ? 128 : 256;
}

/// Two stacks read each key from shared memory half as often.
constexpr int most_stacks(Index element_bytes, int size) { return element_bytes == 2 && size <= 128 ? 2 : 1; }

/// The keys in a step of the forward pass.
constexpr int forward_step(Index element_bytes, int size, int stacks) {
  return element_bytes * size * stacks <= 256 ? 64 : 32;
}

/// The keys, or queries, in a step of the backward pass.
constexpr int backward_step(Index element_bytes, int size) {
  if (element_bytes * size > 256) return 16;
  return element_bytes * size == 256 ? 32 : 64;
}

/// The columns of dK and dV that one block sums.
inline constexpr int most_gradient_columns = 128;

}  // namespace headwise::cuda
