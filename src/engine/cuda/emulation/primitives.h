// The primitives of gpu/primitives.h on the host, as the PTX manual defines them. Below, a lane's `group` is lane / 4
// and its `member` is lane % 4.
#pragma once

#include <bit>
#include <cmath>
#include <functional>

#include "engine/core/element.h"
#include "engine/cuda/geometry.h"

#define HEADWISE_DEVICE inline
#define HEADWISE_UNROLL
#define HEADWISE_NO_UNROLL

namespace headwise::cuda::ptx {

using Word = std::uint32_t;
inline constexpr Word all_lanes = 0xffff'ffff;

int thread();
Index block();
std::byte* shared_memory();
void sync_block();

/// Bit i is lane i's vote.
Word ballot(bool vote);
Word shuffle(Word value, int lane);
inline void add_atomically(float* total, float term) { *total += term; }

inline int count_ones(std::uint64_t bits) { return std::popcount(bits); }
inline int lowest_one(std::uint64_t bits) { return std::countr_zero(bits); }
inline int highest_one(std::uint64_t bits) { return 63 - std::countl_zero(bits); }
inline Word to_bits(float value) { return std::bit_cast<Word>(value); }
inline float from_bits(Word bits) { return std::bit_cast<float>(bits); }

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
float widen(Float16 value);
inline Word to_tf32(float value) { return std::isnan(value) ? 0x7fff'e000 : (to_bits(value) + 0x1000) & 0xffff'e000; }
inline Word to_finite_tf32(float value) {
  const Word rounded = to_tf32(value);
  return (rounded & 0x7fff'ffff) == 0x7f80'0000 ? rounded - 0x2000 : rounded;
}
Word pack(Tag<Float16> type, float low, float high);
Word pack(Tag<BFloat16> type, float low, float high);

/// Writes 16 bytes, of which all but the first `bytes` are zero. They are NaN until this thread has waited.
void copy_async(std::byte* shared, const std::byte* global, int bytes);
void wait_for_copies();

/// Lanes 8i to 8i + 7 give the rows of matrix i, each of eight 16-bit elements. Word i gets elements 2·member and
/// 2·member + 1 of row `group` of that matrix, or of its transpose.
void load_matrices(Word (&words)[4], const std::byte* row);
void load_matrices_transposed(Word (&words)[4], const std::byte* row);

/// C += A·B, with 16 rows, 8 columns and a depth of 8 words. The words of A are (group, member), (group + 8, member),
/// (group, member + 4) and (group + 8, member + 4). Those of B are at depths member and member + 4 of column `group`.
/// C has columns 2·member and 2·member + 1 of row `group`, and then of row group + 8.
void multiply_add(Tag<Float16> type, float (&c)[4], const Word (&a)[4], Word b0, Word b1);
void multiply_add(Tag<BFloat16> type, float (&c)[4], const Word (&a)[4], Word b0, Word b1);
void multiply_add(Tag<float> type, float (&c)[4], const Word (&a)[4], Word b0, Word b1);

void run_grid(unsigned blocks, int shared_bytes, const std::function<void()>& body);

template <class Kernel, class Plan>
void launch(unsigned blocks, int shared_bytes, const Plan& plan, void* /*stream*/) {
  run_grid(blocks, shared_bytes, [&] { Kernel::run(plan); });
}

}  // namespace headwise::cuda::ptx
