// The register tile of the products on quantized blocks: a few rows of queries or weights, times two vectors of
// squares.
//
// A row has four words for each step. For float32 they are its four numbers. For the instructions on bytes it is scaled
// to integers of 22 bits and a sign, and each of those is cut into three signed digits of a byte: a word holds one
// digit of the four, and the last is unused. For vpmaddwd it is scaled to integers of 15 bits and a sign: one
// word holds the first and the third, and the next the other two. The sums of integers are exact.
#pragma once

#include "engine/cpu/kernels/gemm/multiply.h"
#include "engine/cpu/kernels/gemv/block_loads.h"

namespace headwise::cpu::HEADWISE_ISA {

inline constexpr int digit_count = 3;
/// Adding 2²³ rounds a float to an integer, whose digits are then the lowest three bytes. They come with these offsets,
/// which are taken off byte by byte.
inline constexpr std::uint32_t digit_offsets = 0x40'80'80;
inline constexpr float digit_rounder = 0x1p23F + digit_offsets;

/// The integer that a row's largest number becomes. Float32 takes each stored integer in the top byte of its lane
/// instead. Either way the tile's sums are this many times too large.
HEADWISE_INLINE constexpr float block_tile_excess(Instruction method) {
  if (method == Instruction::multiply_add) return 0x1p24F;
  return method == Instruction::dot_bytes ? 0x1p23F - digit_offsets - 8 : 32'760;
}

/// After a row's digits come the values that its lowest digit's sums and its middle one's start from, which make up for
/// the stored integers' `zero`.
template <Index Terms>
inline constexpr Index digit_words = Terms + lanes<float>;

template <int Run>
struct LanesFrom {
  static consteval int source(int lane) { return lane ^ Run; }
};

/// The sum of the lanes, in fewer instructions than sum_of_lanes takes.
template <int Run = lanes<float> / 2, class V>
HEADWISE_INLINE Scalar<V> total_of(V x) {
  if constexpr (Run == 0) {
    return x[0];
  } else {
    return total_of<Run / 2>(x + shuffle<LanesFrom<Run>>(x, x));
  }
}

/// Writes the digits of `numbers`·`factors(place)`, whose magnitudes are at most block_tile_excess.
template <Index Terms, class Factors>
HEADWISE_INLINE void cut_into_digits(const float* numbers, const Factors& factors, std::uint32_t zero,
                                     std::uint32_t* words) {
  Words total{};
  HEADWISE_UNROLL for (Index place = 0; place < Terms; place += lanes<float>) {
    const auto rounded = bits_as<Words>(multiply_add(load(numbers + place), factors(place), splat(digit_rounder)));
    total += rounded;
    const ByteVector digits = bits_as<ByteVector>(rounded) - bits_as<ByteVector>(splat(digit_offsets));
    store(words + place, transpose_bytes(bits_as<Words>(digits)));
  }
  if constexpr (has_unsigned_products) {
    const std::uint32_t lacking =
        static_cast<std::uint32_t>(Terms) * bits_as<std::uint32_t>(digit_rounder) - total_of(total);
    words[Terms] = (lacking & 0xffU) * zero;
    words[Terms + 1] = static_cast<std::uint32_t>(static_cast<std::int32_t>(lacking) >> 8) * zero;
  }
}

/// The same as pairs. Plain rounding would lose many small weights beside a large one, all in the same direction. So
/// those get a dither, which doubles the variance of their errors.
template <Index Terms, bool Dithers, class Factors>
HEADWISE_INLINE void cut_into_pairs(const float* numbers, const Factors& factors, std::uint32_t* words) {
  constexpr ByteVector sources = byte_pattern([](int byte) { return byte / 4 % 2 * 4 + byte / 2 % 2 * 8 + byte % 2; });
  HEADWISE_UNROLL for (Index place = 0; place < Terms; place += lanes<float>) {
    const Floats rounded = Dithers
                               ? multiply_add(load(numbers + place), factors(place), dither(place)) + integer_rounder
                               : multiply_add(load(numbers + place), factors(place), splat(integer_rounder));
    store(words + place, bits_as<Words>(look_up(bits_as<ByteVector>(rounded), sources)));
  }
}

/// What `block_tile` multiplies.
struct TileOperands {
  /// Each row's words, and where among them its starting sums are.
  const std::uint32_t* words;
  Index row_stride, starts;
  /// The first of the two vectors in the first step, and how many squares follow one another in the sum.
  const Words* integers;
  Index squares;
  /// For pairs, if it is not null: two vectors that get each lane's sum of the squared integers.
  float* norms;
};

/// Three sums for each result, or one, must leave a few registers over.
template <Instruction Method>  // NOLINTNEXTLINE(modernize-avoid-c-style-cast): it takes the argument for a cast
inline constexpr int block_tile_rows = Method == Instruction::dot_bytes && vector_bytes == 32 ? 2 : 4;

/// Without this after a loop, GCC keeps two copies of each sum within it, and spills.
HEADWISE_INLINE void settle([[maybe_unused]] auto& sum) {
#if defined(HEADWISE_ISA_avx512) || defined(HEADWISE_ISA_avx2)
  asm volatile("" : "+v"(sum));
#endif
}

template <int Byte>
HEADWISE_INLINE Words to_top_byte(Words x) {
#if defined(HEADWISE_ISA_portable) || defined(HEADWISE_ISA_wide)
  return (x << (24U - 8 * Byte)) & 0xff00'0000U;
#else
  constexpr ByteVector sources =
      byte_pattern([](int byte) { return byte % 4 == 3 ? byte % piece_bytes - 3 + Byte : no_byte; });
  return Byte == 3 ? x & 0xff00'0000U : bits_as<Words>(look_up(bits_as<ByteVector>(x), sources));
#endif
}

template <int Rows>
HEADWISE_INLINE void multiply_as_floats(const TileOperands& operands, Floats (&results)[Rows][2]) {
  // Few rows have too few sums to hide a multiply-add's latency, and so keep several of each.
  constexpr int ways = 4 / Rows;
  Floats sums[ways][Rows][2] = {};
  const Words* integers = operands.integers;
  const std::uint32_t* words = operands.words;
  const std::uint32_t* const end = words + operands.squares * block_size;
  do {
    for_each_constant<bytes_in_lane>([&]<int Byte>(Constant<Byte>) HEADWISE_LAMBDA {
      const Floats numbers[] = {as_floats(to_top_byte<Byte>(integers[0])), as_floats(to_top_byte<Byte>(integers[1]))};
      HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
        const auto* step = reinterpret_cast<const std::byte*>(words + row * operands.row_stride);
        HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
          Floats& sum = sums[Byte % ways][row][i];
#if defined(HEADWISE_ISA_neon)
          accumulate_by_element<Instruction::multiply_add, Byte>(sum, read<Floats>(step), numbers[i]);
#else
          accumulate<Instruction::multiply_add>(sum, numbers[i], splat(read<float>(step + Byte * sizeof(float))));
#endif
        }
      }
    });
    integers += square_vectors;
  } while ((words += bytes_in_lane) != end);
  HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
    HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
      HEADWISE_UNROLL for (int way = 0; way < ways; ++way) settle(sums[way][row][i]);
      results[row][i] = sums[0][row][i];
      HEADWISE_UNROLL for (int way = 1; way < ways; ++way) results[row][i] += sums[way][row][i];
    }
  }
}

/// Each lane of the sums gains the four products of its integers and of a step's digits. It is assembly for the reasons
/// in multiply.h.
HEADWISE_INLINE void accumulate_digits(Words (&sums)[digit_count][2], const Words (&integers)[2],
                                       const std::uint32_t* digits) {
  for_each_constant<digit_count>([&]<int Digit>(Constant<Digit>) HEADWISE_LAMBDA {
#if defined(HEADWISE_ISA_neon)
    const Words factor = load(digits);
#else
    const Words factor = splat(digits[Digit]);
#endif
    HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
      Words& sum = sums[Digit][i];  // NOLINT(misc-const-correctness): the assembly writes it
      const Words stored = integers[i];
#if defined(HEADWISE_ISA_avx512)
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(stored), "v"(factor));
#elif defined(HEADWISE_ISA_avx2)
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(stored), "x"(factor));
#elif defined(HEADWISE_ISA_neon)
      asm volatile(HEADWISE_WITH_DOTPROD "sdot %0.4s, %1.16b, %2.4b[%3]"
                   : "+w"(sum)
                   : "w"(stored), "w"(factor), "i"(Digit));
#else
      for (unsigned shift = 0; shift < 32; shift += 8) {
        sum += ((stored >> shift) & 0xffU) * bits_as<Words>(bits_as<Integers>(factor << (24 - shift)) >> 24);
      }
#endif
    }
  });
}

template <int Rows>
HEADWISE_INLINE void multiply_as_digits(const TileOperands& operands, Floats (&results)[Rows][2]) {
  Words sums[Rows][digit_count][2] = {};
  HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
    const std::uint32_t* starts = operands.words + row * operands.row_stride + operands.starts;
    HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
      if constexpr (has_unsigned_products) sums[row][0][i] = splat(starts[0]), sums[row][1][i] = splat(starts[1]);
      HEADWISE_UNROLL for (int digit = 0; digit < digit_count; ++digit) settle(sums[row][digit][i]);
    }
  }
  const Words* stored = operands.integers;
  const std::uint32_t* words = operands.words;
  const std::uint32_t* const end = words + operands.squares * block_size;
  do {
    HEADWISE_UNROLL for (int step = 0; step < 2; ++step, stored += square_vectors, words += bytes_in_lane) {
      const Words integers[] = {stored[0], stored[1]};
      HEADWISE_UNROLL for (int row = 0; row < Rows; ++row)
          accumulate_digits(sums[row], integers, words + row * operands.row_stride);
    }
  } while (words != end);
  HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
    HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
      HEADWISE_UNROLL for (int digit = 0; digit < digit_count; ++digit) settle(sums[row][digit][i]);
      // The sums of the upper two digits fit one integer.
      const Words upper = sums[row][1][i] + sums[row][2][i] * 256U;
      results[row][i] = multiply_add(as_floats(upper), splat(256.0F), as_floats(sums[row][0][i]));
    }
  }
}

/// The norms are summed as one more row.
template <bool WithNorms, int Rows>
HEADWISE_INLINE void multiply_as_pairs(const TileOperands& operands, Floats (&results)[Rows][2]) {
  constexpr int rows = Rows + (WithNorms ? 1 : 0);
  Floats sums[rows][2] = {};
  const Words* stored = operands.integers;
  const std::uint32_t* words = operands.words;
  const std::uint32_t* const end = words + operands.squares * block_size;
  do {
    HEADWISE_UNROLL for (int parity = 0; parity < 2; ++parity) {
      Floats pairs[2];
      HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
        Words bytes = stored[i];
        settle(bytes);
        const auto high = bits_as<Vec<std::uint16_t>>(bytes) << (parity == 0 ? 8 : 0);
        pairs[i] = bits_as<Floats>(bits_as<Vec<std::int16_t>>(high) >> 8);
      }
      HEADWISE_UNROLL for (int row = 0; row < rows; ++row) {
        const auto factor = row < Rows ? bits_as<Floats>(splat(words[row * operands.row_stride + parity])) : Floats{};
        HEADWISE_UNROLL for (int i = 0; i < 2; ++i)
            accumulate<Instruction::vpmaddwd>(sums[row][i], row < Rows ? factor : pairs[i], pairs[i]);
      }
    }
    stored += square_vectors;
  } while ((words += bytes_in_lane) != end);
  HEADWISE_UNROLL for (int row = 0; row < rows; ++row) {
    HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
      settle(sums[row][i]);
      const Floats sum = as_floats(bits_as<Words>(sums[row][i]));
      if (row < Rows) {
        results[row][i] = sum;
      } else {
        store(operands.norms + i * lanes<float>, sum);
      }
    }
  }
}

template <Instruction Method, int Rows>
HEADWISE_INLINE void block_tile(const TileOperands& operands, Floats (&results)[Rows][2]) {
  if constexpr (Method == Instruction::vpmaddwd) {
    if (operands.norms != nullptr) return multiply_as_pairs<true>(operands, results);
    multiply_as_pairs<false>(operands, results);
  } else if constexpr (Method == Instruction::dot_bytes) {
    multiply_as_digits(operands, results);
  } else {
    multiply_as_floats(operands, results);
  }
}

}  // namespace headwise::cpu::HEADWISE_ISA
