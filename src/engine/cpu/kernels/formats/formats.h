// One entry for each row of core/formats.h, with the members that blocks.h describes.
#pragma once

#include "engine/cpu/kernels/formats/blocks.h"

namespace headwise::cpu::HEADWISE_ISA {

template <>
struct Blocks<DType::q8_0> : BlockLayout<DType::q8_0> {
  static constexpr std::uint8_t zero = 128;
  static constexpr bool has_signed_scale = false;

  /// A scale times an integer is exact in float32.
  HEADWISE_INLINE static Floats numbers(const std::byte* block, Index place, Floats scale) {
    return __builtin_convertvector(widen_signed_bytes(block + scale_bytes + place), Floats) * scale;
  }

  /// The largest magnitude becomes 127.
  HEADWISE_INLINE static void quantize(const float* numbers, std::byte* block) {
    const Floats factor = write_scale(block, bits_as<Floats>(largest_magnitude(numbers)) / 127.0F);
    HEADWISE_UNROLL for (Index place = 0; place < block_size; place += lanes<float>) {
      const Floats x = load(numbers + place) * factor;
      // Halves round away from zero. Adding 0.5 itself would round the float below it up too.
      const Words almost_half = bits_as<Words>(splat(0x1.fffffep-2F)) | (bits_as<Words>(x) & 0x8000'0000U);
      write(block + scale_bytes + place, lowest_bytes(truncated(x + bits_as<Floats>(almost_half))));
    }
  }

  template <class Take>
  HEADWISE_INLINE static void unpack(Words stored, const Take& take) {
    take(0, stored ^ 0x8080'8080U);
  }
};

template <>
struct Blocks<DType::q4_0> : BlockLayout<DType::q4_0> {
  static constexpr std::uint8_t zero = 8;
  static constexpr bool has_signed_scale = true;

  HEADWISE_INLINE static Floats numbers(const std::byte* block, Index place, Floats scale) {
    const Words both = widen_bytes(block + scale_bytes + (place & 15));
    const Words nibbles = (both >> (Words{} + static_cast<std::uint32_t>((place & 16) / 4))) & 15U;
    return __builtin_convertvector(bits_as<Integers>(nibbles) - 8, Floats) * scale;
  }

  /// The first number of the largest magnitude becomes −8.
  HEADWISE_INLINE static void quantize(const float* numbers, std::byte* block) {
    const Integers magnitude = largest_magnitude(numbers);
    // Earlier numbers rank higher, and the lowest bit of a rank is the number's sign.
    const Integers first = largest_of_block(numbers, [&](Integers bits, int place) HEADWISE_LAMBDA {
      const Integers rank = 2 * (static_cast<int>(block_size) - place - lane_numbers<std::int32_t>());
      return (bits & magnitude_bits) == magnitude ? rank - (bits < 0) : Integers{};
    });
    const auto size = bits_as<Floats>(magnitude);
    const Floats factor = write_scale(block, ((((first & 1) != 0) & (magnitude != 0)) ? -size : size) / -8.0F);
    const auto integers = [&](Index place) HEADWISE_LAMBDA {
      const Words rounded = truncated(load(numbers + place) * factor + 8.5F);
      return rounded < 15U ? rounded : Words{} + 15U;
    };
    HEADWISE_UNROLL for (Index place = 0; place < block_size / 2; place += lanes<float>) {
      write(block + scale_bytes + place, lowest_bytes(integers(place) | (integers(place + block_size / 2) << 4U)));
    }
  }

  template <class Take>
  HEADWISE_INLINE static void unpack(Words stored, const Take& take) {
    take(0, stored & 0x0f0f'0f0fU);
    take(16, (stored >> 4U) & 0x0f0f'0f0fU);
  }
};

}  // namespace headwise::cpu::HEADWISE_ISA
