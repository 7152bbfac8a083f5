#include "engine/cpu/kernels/quantize.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr std::int32_t magnitude_bits = 0x7fff'ffff;

template <class S>
void dequantize_as(const Strided& source, Index rows, Index columns, Tile<float> destination) {
  for (Index row = 0; row < rows; ++row) {
    const std::byte* block = source.data + row * source.row_stride;
    for (float* to = destination.row(row); to < destination.row(row) + columns; to += block_size, block += S::bytes) {
      const Vec<float> scale = S::scale(block);
      HEADWISE_UNROLL for (Index place = 0; place < block_size; place += lanes<float>) {
        store(to + place, S::numbers(block, place, scale));
      }
    }
  }
}

/// The largest of `key(vector, its place)` over a block, in every lane.
template <class Key>
HEADWISE_INLINE Integers largest_of_block(const float* numbers, const Key& key) {
  const auto join = [](Integers a, Integers b) HEADWISE_LAMBDA { return a > b ? a : b; };
  Integers largest{};
  HEADWISE_UNROLL for (int place = 0; place < block_size; place += lanes<float>) {
    largest = join(largest, key(bits_as<Integers>(load(numbers + place)), place));
  }
  return across_lanes(largest, join);
}

/// The bits of magnitudes order as integers do, with NaN above infinity.
HEADWISE_INLINE Integers largest_magnitude(const float* numbers) {
  return largest_of_block(numbers, [](Integers bits, int) HEADWISE_LAMBDA { return bits & magnitude_bits; });
}

/// Writes the scale, and returns what the numbers are multiplied by.
HEADWISE_INLINE Vec<float> write_scale(std::byte* block, Vec<float> scale) {
  write(block, to_float16(scale)[0]);
  return scale == 0.0F ? Vec<float>{} : 1.0F / scale;
}

/// Towards zero. NaN, whose block's scale is not finite either, gives the same integer on every processor.
HEADWISE_INLINE Words truncated(Vec<float> x) {
  return bits_as<Words>(__builtin_convertvector(absolute(x) < 256.0F ? x : Vec<float>{}, Integers));
}

HEADWISE_INLINE void quantize_to_8_bits(const float* numbers, std::byte* block) {
  const Vec<float> factor = write_scale(block, bits_as<Vec<float>>(largest_magnitude(numbers)) / 127.0F);
  HEADWISE_UNROLL for (Index place = 0; place < block_size; place += lanes<float>) {
    const Vec<float> x = load(numbers + place) * factor;
    // Halves round away from zero. Adding 0.5 itself would round the float below it up too.
    const Words almost_half = bits_as<Words>(splat(0x1.fffffep-2F)) | (bits_as<Words>(x) & 0x8000'0000U);
    write(block + scale_bytes + place, lowest_bytes(truncated(x + bits_as<Vec<float>>(almost_half))));
  }
}

/// The first number of the largest magnitude becomes −8.
HEADWISE_INLINE void quantize_to_4_bits(const float* numbers, std::byte* block) {
  const Integers magnitude = largest_magnitude(numbers);
  const Integers first = largest_of_block(numbers, [&](Integers bits, int place) HEADWISE_LAMBDA {
    const Integers rank = 2 * (static_cast<int>(block_size) - place - lane_numbers<std::int32_t>());
    return (bits & magnitude_bits) == magnitude ? rank - (bits < 0) : Integers{};
  });
  const auto size = bits_as<Vec<float>>(magnitude);
  const Vec<float> factor = write_scale(block, ((((first & 1) != 0) & (magnitude != 0)) ? -size : size) / -8.0F);
  const auto integers = [&](Index place) HEADWISE_LAMBDA {
    const Words rounded = truncated(load(numbers + place) * factor + 8.5F);
    return rounded < 15U ? rounded : Words{} + 15U;
  };
  HEADWISE_UNROLL for (Index place = 0; place < block_size / 2; place += lanes<float>) {
    write(block + scale_bytes + place, lowest_bytes(integers(place) | (integers(place + block_size / 2) << 4U)));
  }
}

}  // namespace

void dequantize_rows(const Strided& source, Index rows, Index columns, Tile<float> destination) {
  visit_blocks(source.dtype, [&]<class S>(Tag<S>) { dequantize_as<S>(source, rows, columns, destination); });
}

void dequantize_rows(const Strided& source, Index rows, Index columns, Tile<double> destination) {
  float numbers[block_size];
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; column += block_size) {
      dequantize_rows(source.from(row, column), 1, block_size, Tile<float>{numbers, 0});
      for (Index place = 0; place < block_size; ++place) destination.row(row)[column + place] = numbers[place];
    }
  }
}

void quantize_rows(Tile<float> source, Index rows, Index columns, const Strided& destination) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; column += block_size) {
      std::byte* block = destination.from(row, column).data;
      if (destination.dtype == DType::q8_0) {
        quantize_to_8_bits(source.row(row) + column, block);
      } else {
        quantize_to_4_bits(source.row(row) + column, block);
      }
    }
  }
}

}  // namespace headwise::cpu::HEADWISE_ISA
