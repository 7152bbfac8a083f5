// The blocks of core/blocks.h, a vector at a time.
#pragma once

#include "engine/cpu/kernels/convert.h"
#include "engine/cpu/kernels/transfer.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Stands for a quantized type, where a template takes an element type.
template <DType Kind>
struct Blocks {
  static constexpr Index bytes = block_bytes(Kind);
  /// How many pieces of 16 bytes follow the scale.
  static constexpr int pieces = (bytes - scale_bytes) / 16;
  /// The unsigned integer that stands for 0, which is also the largest magnitude.
  static constexpr std::uint8_t zero = Kind == DType::q8_0 ? 128 : 8;
  /// Whether quantizing gives negative scales.
  static constexpr bool has_signed_scale = Kind == DType::q4_0;

  /// `stored` has bytes of integers from any blocks. Calls `take(channel, integers)` with the unsigned integers that
  /// they hold, in the same order. A block's byte i stands for channel `channel` + i.
  template <class Take>
  HEADWISE_INLINE static void unpack(Words stored, const Take& take) {
    if constexpr (Kind == DType::q8_0) {
      take(0, stored ^ 0x8080'8080U);
    } else {
      take(0, stored & 0x0f0f'0f0fU);
      take(16, (stored >> 4U) & 0x0f0f'0f0fU);
    }
  }

  HEADWISE_INLINE static Vec<float> scale(const std::byte* block) {
    return from_float16(Halves{} + read<std::uint16_t>(block));
  }

  /// The block's numbers from `place` on. A scale times an integer is exact in float32.
  HEADWISE_INLINE static Vec<float> numbers(const std::byte* block, Index place, Vec<float> scale) {
    if constexpr (Kind == DType::q8_0) {
      return __builtin_convertvector(widen_signed_bytes(block + scale_bytes + place), Vec<float>) * scale;
    } else {
      const Words pairs = widen_bytes(block + scale_bytes + (place & 15));
      const Words halves = (pairs >> (Words{} + static_cast<std::uint32_t>((place & 16) / 4))) & 15U;
      return __builtin_convertvector(bits_as<Integers>(halves) - 8, Vec<float>) * scale;
    }
  }
};

template <class S>
inline constexpr bool is_blocks = false;
template <DType Kind>
inline constexpr bool is_blocks<Blocks<Kind>> = true;

/// Returns `visit(Tag<Blocks<kind>>)`, for a quantized type.
template <class Visit>
HEADWISE_INLINE auto visit_blocks(DType kind, const Visit& visit) {
  return kind == DType::q8_0 ? visit(Tag<Blocks<DType::q8_0>>{}) : visit(Tag<Blocks<DType::q4_0>>{});
}

void dequantize_rows(const Strided& source, Index rows, Index columns, Tile<float> destination);
void dequantize_rows(const Strided& source, Index rows, Index columns, Tile<double> destination);

/// Rounds as ggml's reference does.
void quantize_rows(Tile<float> source, Index rows, Index columns, const Strided& destination);

}  // namespace headwise::cpu::HEADWISE_ISA
