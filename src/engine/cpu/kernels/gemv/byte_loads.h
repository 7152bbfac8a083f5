// Reads quantized blocks for products of bytes, in which each lane holds four neighbours in the sum: four channels of
// one key, or one channel of four values. It is for vectors of 64 bytes.
#pragma once

#include <immintrin.h>

#include "engine/cpu/kernels/gemv/row_products.h"

namespace headwise::cpu::HEADWISE_ISA {

inline constexpr int bytes_in_lane = 4;
/// A vector consists of pieces of 16 bytes, within which a shuffle is cheap.
inline constexpr int piece_bytes = 16;
inline constexpr int pieces_in_vector = vector_bytes / piece_bytes;

using ByteVector = Vec<std::uint8_t>;

using Piece = VectorOf<std::uint32_t, 4>::type;
using TwoPieces = VectorOf<std::uint32_t, 8>::type;

// With these intrinsics `high` can come straight from memory. For a shuffle the compiler would load it first.
HEADWISE_INLINE TwoPieces side_by_side(Piece low, Piece high) {
  const __m256i wide = _mm256_castsi128_si256(bits_as<__m128i>(low));
  return bits_as<TwoPieces>(_mm256_inserti128_si256(wide, bits_as<__m128i>(high), 1));
}

HEADWISE_INLINE Words side_by_side(TwoPieces low, TwoPieces high) {
#if defined(HEADWISE_ISA_avx512)
  const __m512i wide = _mm512_castsi256_si512(bits_as<__m256i>(low));
  return bits_as<Words>(_mm512_maskz_inserti64x4(0xff, wide, bits_as<__m256i>(high), 1));
#else
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#endif
}

/// As many stored integers of `block` as fill a vector, from rows `first`, `first + step`, …
template <class Format, int Rows = pieces_in_vector / Format::pieces>
HEADWISE_INLINE auto load_stored(const Stream& rows, Index first, Index step, Index block) {
  if constexpr (Rows == 1) {
    using Stored = std::conditional_t<Format::pieces == 1, Piece, TwoPieces>;
    return read<Stored>(rows.row(first, block * Format::bytes + scale_bytes));
  } else {
    return side_by_side(load_stored<Format, Rows / 2>(rows, first, step, block),
                        load_stored<Format, Rows / 2>(rows, first + Rows / 2 * step, step, block));
  }
}

struct TransposedBytes {
  static consteval int source(int byte) { return byte / 16 * 16 + byte % 4 * 4 + byte % 16 / 4; }
};

/// Transposes each piece, as 4 × 4 bytes.
HEADWISE_INLINE Words transpose_bytes(Words x) {
  return bits_as<Words>(shuffle<TransposedBytes>(bits_as<ByteVector>(x), bits_as<ByteVector>(x)));
}

/// The even or the odd pieces of two vectors.
template <int Parity>
struct EveryOtherPiece {
  static consteval int source(int lane) { return lane / 4 * 8 + Parity * 4 + lane % 4; }
};

/// Two vectors hold four rows of `Pieces` pieces. This gathers lane i of every row's piece number `Part` into piece i.
template <int Pieces, int Part>
struct LanesOfFourRows {
  static consteval int source(int lane) { return (lane % 4 * Pieces + Part) * 4 + lane / 4; }
};

#if defined(HEADWISE_ISA_avx512)
/// Each lane of `sum` gains the four products of its unsigned bytes in a and its signed bytes in b. It is assembly for
/// the reasons in multiply.h.
HEADWISE_INLINE void accumulate_bytes(Words& sum, Words a, Words b) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

/// The same, with the four bytes at `b` in every lane.
HEADWISE_INLINE void accumulate_bytes(Words& sum, Words a, const std::uint32_t* b) {
  asm volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(*b));
}
#else
[[gnu::noinline]] inline void accumulate_bytes(Words& sum, const Words& a, const Words& b) {
  for (unsigned shift = 0; shift < 32; shift += 8) {
    sum += ((a >> shift) & 0xffU) * bits_as<Words>(bits_as<Integers>(b << (24 - shift)) >> 24);
  }
}

HEADWISE_INLINE void accumulate_bytes(Words& sum, Words a, const std::uint32_t* b) {
  accumulate_bytes(sum, a, splat(*b));
}
#endif

/// Fills `scales`, which is [blocks × keys], to the end of the last vector of keys.
template <class Format>
[[gnu::noinline]] void gather_scales(const Stream& rows, std::uint16_t* scales) {
  constexpr int count = piece_bytes / scale_bytes;
  const Index blocks = rows.columns / block_size;
  const Index end = round_up(rows.count, lanes<float>);
  for (Index first = 0; first < end; first += count) {
    const std::byte* starts[count];
    HEADWISE_UNROLL for (int i = 0; i < count; ++i) starts[i] = rows.row(first + i);
    for (Index block = 0; block < blocks; ++block) {
      VectorOf<std::uint16_t, count>::type piece{};
      HEADWISE_UNROLL for (int i = 0; i < count; ++i) piece[i] = read<std::uint16_t>(starts[i] + block * Format::bytes);
      write(reinterpret_cast<std::byte*>(scales + block * decode_tile_keys + first), piece);
    }
  }
}

/// The unsigned integers of a block for a vector of keys: a vector for each group of four channels.
template <class Format>
HEADWISE_INLINE void load_key_bytes(const Stream& k, Index first, Index block, Words* bytes) {
  constexpr int keys = lanes<float> / Format::pieces;
  Words quads[Format::pieces][4];
  HEADWISE_UNROLL for (Index part = 0; part < Format::pieces; ++part) {
    HEADWISE_UNROLL for (int i = 0; i < 4; ++i) quads[part][i] =
        load_stored<Format>(k, first + part * keys + i, 4, block);
    transpose_quads(quads[part]);
  }
  HEADWISE_UNROLL for (int i = 0; i < 4; ++i) {
    for_each_constant<Format::pieces>([&]<int Part>(Constant<Part>) HEADWISE_LAMBDA {
      const Words stored =
          Format::pieces == 1 ? quads[0][i] : shuffle<EveryOtherPiece<Part>>(quads[0][i], quads[Format::pieces - 1][i]);
      Format::unpack(stored, [&](int channel, Words integers) HEADWISE_LAMBDA {
        bytes[(Part * piece_bytes + channel) / bytes_in_lane + i] = integers;
      });
    });
  }
}

/// The signed integers of a block for four values, a lane for each channel. A value's are negated if its byte of
/// `signs` is all ones.
template <class Format>
HEADWISE_INLINE void load_value_bytes(const Stream& v, Index first, Index block, std::uint32_t signs, Words* bytes) {
  const Words low = load_stored<Format>(v, first, 1, block);
  const Words high = Format::pieces == 1 ? low : load_stored<Format>(v, first + 2, 1, block);
  const auto flip = bits_as<ByteVector>(splat(signs));
  for_each_constant<Format::pieces>([&]<int Part>(Constant<Part>) HEADWISE_LAMBDA {
    const Words stored = transpose_bytes(shuffle<LanesOfFourRows<Format::pieces, Part>>(low, high));
    if constexpr (Format::has_signed_scale) {
      Format::unpack(stored, [&](int channel, Words integers) HEADWISE_LAMBDA {
        // ~a − ~b is b − a.
        const ByteVector centred = (bits_as<ByteVector>(integers) ^ flip) - (Format::zero ^ flip);
        bytes[Part + channel / piece_bytes] = bits_as<Words>(centred);
      });
    } else {
      bytes[Part] = stored;
    }
  });
}

}  // namespace headwise::cpu::HEADWISE_ISA
