// A warp's two matrix products. Every kernel is made of these.
#pragma once

#include "engine/cuda/kernels/tiles.h"

namespace headwise::cuda {

/// A float32 as the sum of two TF32 numbers. `high` stays finite, so an infinity goes in `low`, which never meets the
/// other factor's low part: that may be 0, or of the other sign.
HEADWISE_DEVICE void split(Word number, Word& high, Word& low) {
  high = ptx::to_finite_tf32(ptx::from_bits(number));
  low = ptx::to_tf32(ptx::from_bits(number) - ptx::from_bits(high));
}

/// c += a·b. float32 takes three TF32 products. `Swapped` orders them so that b·a has the very bits of a·b.
template <class T, bool Swapped = false>
HEADWISE_DEVICE void multiply_add(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
  if constexpr (sizeof(T) == 2) {
    ptx::multiply_add(Tag<T>{}, c, a, b0, b1);
  } else {
    // Index 0 is the high part.
    Word a_parts[2][4];
    Word b_parts[2][2];
    HEADWISE_UNROLL
    for (int i = 0; i < 4; ++i) split(a[i], a_parts[0][i], a_parts[1][i]);
    split(b0, b_parts[0][0], b_parts[1][0]);
    split(b1, b_parts[0][1], b_parts[1][1]);
    // Tensor cores truncate what they add to, so the long sum is kept outside them.
    float term[4] = {};
    constexpr int first = Swapped ? 1 : 0;
    ptx::multiply_add(Tag<T>{}, term, a_parts[first], b_parts[1 - first][0], b_parts[1 - first][1]);
    ptx::multiply_add(Tag<T>{}, term, a_parts[1 - first], b_parts[first][0], b_parts[first][1]);
    ptx::multiply_add(Tag<T>{}, term, a_parts[0], b_parts[0][0], b_parts[0][1]);
    HEADWISE_UNROLL
    for (int i = 0; i < 4; ++i) c[i] += term[i];
  }
}

/// This warp's rows of a, times bᵀ.
template <int Stacks, bool Swapped = false, class T, int Rows, int Columns, int Size>
HEADWISE_DEVICE RegisterTile<Stacks, Columns> times_transposed(const SharedTile<T, Rows, Size>& a,
                                                               const SharedTile<T, Columns, Size>& b) {
  constexpr int pitch = SharedTile<T, Rows, Size>::pitch;
  const std::byte* a_row = a.row(warp() * Stacks * stack_rows + lane() % 16) + lane() / 16 * 16;
  const std::byte* b_row = b.row(lane() % 8 + lane() / 16 * 8) + lane() / 8 % 2 * 16;
  RegisterTile<Stacks, Columns> result;
  // One mma is 32 bytes deep in every type.
  const auto step = [&](int depth) {
    Word a_words[Stacks][4];
    HEADWISE_UNROLL
    for (int stack = 0; stack < Stacks; ++stack) ptx::load_matrices(a_words[stack], a_row + 16 * stack * pitch + depth);
    HEADWISE_UNROLL
    for (int block = 0; block < Columns / 8; block += 2) {
      Word b_words[4];
      ptx::load_matrices(b_words, b_row + 8 * block * pitch + depth);
      HEADWISE_UNROLL
      for (int stack = 0; stack < Stacks; ++stack) {
        multiply_add<T, Swapped>(result.blocks[stack][block], a_words[stack], b_words[0], b_words[1]);
        multiply_add<T, Swapped>(result.blocks[stack][block + 1], a_words[stack], b_words[2], b_words[3]);
      }
    }
  };
  if constexpr (sizeof(T) == 2) {
    HEADWISE_UNROLL
    for (int depth = 0; depth < 2 * Size; depth += 32) step(depth);
  } else {
    HEADWISE_NO_UNROLL
    for (int depth = 0; depth < 4 * Size; depth += 32) step(depth);
  }
  return result;
}

/// sums += a·b, on b's columns from `first_column`. A product's result already lies as the next one's a must.
template <class T, int Stacks, int Columns, int Depth, int Size>
  requires(sizeof(T) == 2)
HEADWISE_DEVICE void add_product(RegisterTile<Stacks, Columns>& sums, const RegisterTile<Stacks, Depth>& a,
                                 const SharedTile<T, Depth, Size>& b, int first_column = 0) {
  const std::byte* b_row = b.row(lane() % 16) + lane() / 16 * 16 + 2 * first_column;
  HEADWISE_UNROLL
  for (int depth = 0; depth < Depth; depth += 16) {
    Word a_words[Stacks][4];
    HEADWISE_UNROLL
    for (int word = 0; word < 4 * Stacks; ++word) {
      const float* pair = a.blocks[word / 4][depth / 8 + word % 4 / 2] + word % 2 * 2;
      a_words[word / 4][word % 4] = ptx::pack(Tag<T>{}, pair[0], pair[1]);
    }
    HEADWISE_UNROLL
    for (int block = 0; block < Columns / 8; block += 2) {
      Word b_words[4];
      ptx::load_matrices_transposed(b_words, b_row + depth * SharedTile<T, Depth, Size>::pitch + 16 * block);
      HEADWISE_UNROLL
      for (int stack = 0; stack < Stacks; ++stack) {
        multiply_add<T>(sums.blocks[stack][block], a_words[stack], b_words[0], b_words[1]);
        multiply_add<T>(sums.blocks[stack][block + 1], a_words[stack], b_words[2], b_words[3]);
      }
    }
  }
}

/// In TF32 a lane needs depths m and m + 4, and holds 2m and 2m + 1. Taking b's rows in that order spares a shuffle.
template <int Columns, int Depth, int Size>
HEADWISE_DEVICE void add_product(RegisterTile<1, Columns>& sums, const RegisterTile<1, Depth>& a,
                                 const SharedTile<float, Depth, Size>& b, int first_column = 0) {
  HEADWISE_UNROLL
  for (int depth = 0; depth < Depth; depth += 8) {
    const float* own = a.blocks[0][depth / 8];
    const Word a_words[] = {ptx::to_bits(own[0]), ptx::to_bits(own[2]), ptx::to_bits(own[1]), ptx::to_bits(own[3])};
    const Word* even = reinterpret_cast<const Word*>(b.row(depth + lane() % 4 * 2)) + first_column + lane() / 4;
    const Word* odd = even + SharedTile<float, Depth, Size>::pitch / 4;
    HEADWISE_UNROLL
    for (int block = 0; block < Columns / 8; ++block) {
      multiply_add<float>(sums.blocks[0][block], a_words, even[8 * block], odd[8 * block]);
    }
  }
}

}  // namespace headwise::cuda
