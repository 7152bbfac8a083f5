#include <gtest/gtest.h>

#include <algorithm>

#include "arrays.h"
#include "engine/core/formats.h"

namespace headwise::test {
namespace {

/// ggml's rounding, one number at a time.
void append_block(DType kind, std::span<const float> x, std::vector<std::byte>& bytes) {
  float extreme = 0;
  for (const float number : x) extreme = std::abs(number) > std::abs(extreme) ? number : extreme;
  const float scale = kind == DType::q8_0 ? std::abs(extreme) / 127 : extreme / -8;
  const float factor = scale == 0 ? 0 : 1 / scale;
  bytes.resize(bytes.size() + scale_bytes);
  write_number(&bytes[bytes.size() - scale_bytes], DType::float16, scale);
  const auto nibble = [&](Index place) { return std::min(15, static_cast<int>(x[place] * factor + 8.5F)); };
  for (Index place = 0; place < block_bytes(kind) - scale_bytes; ++place) {
    const int byte =
        kind == DType::q8_0 ? static_cast<int>(std::round(x[place] * factor)) : nibble(place) + 16 * nibble(place + 16);
    bytes.push_back(static_cast<std::byte>(byte));
  }
}

TEST(Quantize, GivesGgmlsBytesAndReadsThemBack) {
  Random random(3);
  const Dims shape{90, 96};
  std::vector<float> numbers(element_count(shape));
  for (Index index = 0; index < std::ssize(numbers); ++index) {
    const Index row = index / shape[1];
    // Halves up to 127 make ties, both of rounding and of magnitude.
    const double halves = std::clamp(std::round(120 * normal(random)) / 2, -127.0, 127.0);
    const double wide = std::ldexp(normal(random), static_cast<int>(row / 2) - 30);
    numbers[index] = static_cast<float>(row % 2 == 0 ? wide : halves);
  }
  std::fill_n(numbers.begin(), block_size, -0.0F);
  for (const DType kind : {DType::q8_0, DType::q4_0}) {
    std::vector<std::byte> expected;
    for (auto first = numbers.begin(); first != numbers.end(); first += block_size)
      append_block(kind, {first, block_size}, expected);
    std::vector<std::byte> bytes(quantized_bytes(kind, shape));
    const MutableTensorView blocks(bytes.data(), kind, shape, quantized_strides(kind, shape));
    quantize({numbers.data(), shape}, blocks);
    EXPECT_EQ(bytes, expected) << to_string(kind);

    Arrays arrays;
    const MutableTensorView restored = arrays.scrambled(DType::float32, shape, random);
    dequantize(blocks, restored);
    EXPECT_EQ(values_of(restored), values_of(blocks));
  }
}

TEST(Quantize, LeavesNoFiniteNumberInABlockThatItCannotHold) {
  Arrays arrays;
  Random random(1);
  for (const DType kind : {DType::q8_0, DType::q4_0}) {
    for (const double bad : {not_a_number, infinity, -infinity, 1e10}) {
      const MutableTensorView blocks = arrays.scrambled(kind, {64}, random);
      fill(blocks, [&](Index index) { return index == 20 ? bad : 1; });
      const Values values = values_of(blocks);
      for (Index index = 0; index < 64; ++index) EXPECT_EQ(std::isfinite(values[index]), index >= 32) << bad;
    }
  }
}

}  // namespace
}  // namespace headwise::test
