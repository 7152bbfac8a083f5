// What the kernels need to know of a stored format. core/formats.h defines the formats themselves.
#pragma once

#include "engine/core/formats.h"
#include "engine/cpu/kernels/simd/convert.h"

namespace headwise::cpu::HEADWISE_ISA {

/// A format, where a template takes an element type. Each specialization derives from BlockLayout, and has:
///
///   numbers(block, place, scale)   a vector of the block's numbers from `place` on
///   quantize(numbers, block)       writes a block from 32 floats, rounding as ggml's reference does
///
/// A format that `is_scaled_bytes` also has what gemv/byte_loads.h reads:
///
///   zero                           the unsigned integer that stands for 0, which is also the largest magnitude
///   has_signed_scale               whether quantizing gives negative scales
///   unpack(stored, take)           `stored` has bytes from any blocks. It calls `take(channel, integers)` with the
///                                  unsigned integers that they hold, where byte i stands for channel `channel` + i
template <DType Kind>
struct Blocks;

template <class S>
inline constexpr bool is_blocks = false;
template <DType Kind>
inline constexpr bool is_blocks<Blocks<Kind>> = true;

template <DType Kind>
struct BlockLayout {
  static constexpr Index bytes = format_v<Kind>.block_bytes;
  /// How many pieces of 16 bytes follow the scale.
  static constexpr int pieces = (bytes - scale_bytes) / 16;

  /// The block's scale in every lane.
  HEADWISE_INLINE static Floats scale(const std::byte* block) {
    return from_float16(Halves{} + read<std::uint16_t>(block));
  }
};

/// The largest of `key(bits of a vector of numbers, its place)` over a block, in every lane.
template <class Key>
HEADWISE_INLINE Integers largest_of_block(const float* numbers, const Key& key) {
  const auto join = [](Integers a, Integers b) HEADWISE_LAMBDA { return a > b ? a : b; };
  Integers largest{};
  HEADWISE_UNROLL for (int place = 0; place < block_size; place += lanes<float>) {
    largest = join(largest, key(bits_as<Integers>(load(numbers + place)), place));
  }
  return across_lanes(largest, join);
}

/// The bits of a block's largest absolute value.
HEADWISE_INLINE Integers largest_magnitude(const float* numbers) {
  return largest_of_block(numbers, [](Integers bits, int) HEADWISE_LAMBDA { return bits & magnitude_bits; });
}

/// Writes the scale, and returns what the numbers are multiplied by.
HEADWISE_INLINE Floats write_scale(std::byte* block, Floats scale) {
  write(block, to_float16(scale)[0]);
  return scale == 0.0F ? Floats{} : 1.0F / scale;
}

/// Towards zero. NaN, whose block's scale is not finite either, gives the same integer on every processor.
HEADWISE_INLINE Words truncated(Floats x) {
  return bits_as<Words>(__builtin_convertvector(absolute(x) < 256.0F ? x : Floats{}, Integers));
}

}  // namespace headwise::cpu::HEADWISE_ISA
