// Packs floats as the dot-product instructions want them, which is often called the VNNI layout: each 32-bit lane holds
// a pair of 16-bit numbers that are neighbours in the sum. A pair is typed as one float.
#pragma once

#include "engine/cpu/kernels/gemm/multiply.h"
#include "engine/cpu/kernels/simd/convert.h"
#include "engine/cpu/kernels/tiles/transfer.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Half number i of the result is half number `source(i)` of a followed by b.
template <class Source>
HEADWISE_INLINE Floats pick_halves(Floats a, Floats b, Source /*source*/) {
  using Shorts = Vec<std::uint16_t>;
  return [&]<int... Half>(std::integer_sequence<int, Half...>) HEADWISE_LAMBDA {
    return bits_as<Floats>(__builtin_shufflevector(bits_as<Shorts>(a), bits_as<Shorts>(b), Source{}(Half)...));
  }(std::make_integer_sequence<int, lanes<std::uint16_t>>{});
}

/// The lanes of a and then those of b, so that neighbouring lanes pair up. Integers come with the rounder added.
template <Packing Type>
HEADWISE_INLINE Floats concatenate(Floats a, Floats b) {
  if constexpr (Type == Packing::int16) {
    return pick_halves(a, b, [](int half) { return 2 * half; });
  } else if constexpr (Type == Packing::float16) {
    const Halves both[] = {to_float16(a), to_float16(b)};
    return read<Floats>(reinterpret_cast<const std::byte*>(both));
  } else {
#if defined(HEADWISE_ISA_avx512)
    Floats pairs;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b));
    return pairs;
#elif defined(HEADWISE_ISA_neon)
    Floats pairs;
    asm volatile(HEADWISE_WITH_BF16 "bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(pairs) : "w"(a), "w"(b));
    return pairs;
#else
    return concatenate<Packing::int16>(bits_as<Floats>(widen(to_bfloat16(a))), bits_as<Floats>(widen(to_bfloat16(b))));
#endif
  }
}

/// Pairs each lane of a with the same lane of b. fmlal wants the two in the halves of the vector instead.
template <Packing Type>
HEADWISE_INLINE Floats zip(Floats a, Floats b) {
  if constexpr (Type == Packing::int16) {
    return bits_as<Floats>((bits_as<Words>(a) & 0xffffU) | (bits_as<Words>(b) << 16U));
  } else if constexpr (Type == Packing::float16) {
    return concatenate<Type>(a, b);
  } else {
    const Floats both = concatenate<Type>(a, b);
    return pick_halves(both, both, [](int half) { return half / 2 + half % 2 * static_cast<int>(lanes<float>); });
  }
}

/// A quicker zip to bfloat16, which rounds ties away from 0 and may lose a NaN.
HEADWISE_INLINE Floats zip_rounded(Floats a, Floats b) {
  const Words low = bits_as<Words>(a) + 0x8000U;
  const Words high = bits_as<Words>(b) + 0x8000U;
#if defined(HEADWISE_ISA_avx512)
  const __m512i upper = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return bits_as<Floats>(
      _mm512_mask_shuffle_epi8(bits_as<__m512i>(high), 0x3333'3333'3333'3333, bits_as<__m512i>(low), upper));
#elif defined(HEADWISE_ISA_neon)
  return bits_as<Floats>(vtrn2q_u16(bits_as<uint16x8_t>(low), bits_as<uint16x8_t>(high)));
#else
  return bits_as<Floats>((low >> 16U) | (high & 0xffff'0000U));
#endif
}

HEADWISE_INLINE void clear_rows(Tile<float> tile, Range rows, Index columns) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index column = 0; column < columns; column += lanes<float>) store(tile.row(row) + column, Floats{});
  }
}

// Below, rows are readable and writable up to the end of their last vector. `pairs` may be `source`. Integers are the
// source's numbers times their row's factor.
template <Packing Type>
struct Pack {
  /// Pairs columns 0 and 1, 2 and 3, … of each row.
  static void columns(Tile<float> source, Index rows, Index columns, Tile<float> pairs, const float* factors = nullptr);
  /// Pairs neighbouring rows. If `lead` is 1, a row of zeros comes first; another makes the count even.
  static void rows(Tile<float> source, Index rows, Index columns, Tile<float> pairs, Index lead = 0,
                   const float* factors = nullptr);
};

/// Room for rows in pairs of columns, as the left operand of a product.
HEADWISE_INLINE Tile<float> take_packed_columns(const ProductKind& kind, Index rows, Index columns, Worker& worker) {
  return take_padded<float>(worker, rows + kind.tile_rows, kind.depth_of(columns));
}

/// Rows of the kind's own 16-bit floats as pairs of columns: where they lie if the product can read them well there,
/// and otherwise in `pairs`.
Tile<float> stage_pairs(const ProductKind& kind, const Source& source, Index rows, Index columns, Tile<float> scratch,
                        Tile<float> pairs);

/// The largest absolute value and the sum of squares of up to a vector's count of rows. The last one repeats.
Floats row_magnitudes(Tile<float> source, Index rows, Index columns);
Floats row_squares(Tile<float> source, Index rows, Index columns);

}  // namespace headwise::cpu::HEADWISE_ISA
