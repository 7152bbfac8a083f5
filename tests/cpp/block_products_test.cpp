// Up to 64 rows on quantized keys and values, which most processors multiply as integers. Each row must keep the
// contract's accuracy, on the data that scaling to integers finds hardest.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cases.h"
#include "engine/core/formats.h"
#include "engine/core/views.h"
#include "engine/cpu/backend.h"
#include "engine/cpu/plans.h"
#include "engine/reference/reference.h"

namespace headwise::test {
namespace {

class BlockProducts : public testing::TestWithParam<DType> {
 protected:
  static constexpr Index key_count = 600;
  static constexpr Index channels = 96;

  BlockProducts() { use_rows(7); }

  MutableTensorView in_blocks(const Dims& shape, const Values& values, DType kind = GetParam()) {
    void* room = input.arrays.filled(DType::boolean, {quantized_bytes(kind, shape)}, {0}).data;
    const MutableTensorView blocks{room, kind, shape, quantized_strides(kind, shape)};
    fill(blocks, [&](Index index) { return values[index]; });
    return blocks;
  }

  void use_rows(Index rows) {
    input = plain_case({{}, 1, 1, rows, key_count, channels, channels});
    input.k = in_blocks(input.k.shape, values_of(input.k));
    input.v = v = in_blocks(input.k.shape, values_of(input.v.value_or(input.k)));
    input.lse = input.backward = false;
  }

  static std::byte* block_of(const MutableTensorView& view, Index row, Index block) {
    return static_cast<std::byte*>(view.data) + bytes_of_blocks(view.dtype, row * channels + block * block_size);
  }

  [[nodiscard]] Values output() const { return run(input, cpu::backend).at("output"); }

  [[nodiscard]] double worst_row() const {
    return worst_row_error(output(), run(input, reference::backend).at("output"), channels);
  }

  /// Bytes and float32 are held to a tighter bound than the contract's, which 16-bit integers need.
  [[nodiscard]] static double allowed(double tight) {
    return cpu::pairs_for_blocks(1) == cpu::Instruction::vpmaddwd ? contract : tight;
  }

  static constexpr double contract = 1e-3;
  /// One for decode, and one for prefill.
  static constexpr Index row_counts[] = {4, cpu::max_block_rows + 1};

  Case input;
  MutableTensorView v;
};

INSTANTIATE_TEST_SUITE_P(Types, BlockProducts,
                         testing::Values(DType::q8_0, DType::q4_0, DType::q4_1, DType::q5_0, DType::q5_1,
                                         DType::iq4_nl));

TEST_P(BlockProducts, EveryCountOfRowsIsAccurate) {
  for (const Index rows : std::initializer_list<Index>{1, 2, 3, 4, 5, 11, cpu::max_block_rows}) {
    use_rows(rows);
    input.options = {.causal = true, .offset = key_count - 3 * rows};
    EXPECT_LE(worst_row(), allowed(tolerance(DType::float32, false))) << rows << " rows";
    input.lse = input.backward = true;
    EXPECT_EQ(mismatches(input, cpu::backend), "") << rows << " rows";
  }
}

TEST_P(BlockProducts, TheMostRowsWhoseKeysAreSplit) {
  use_rows(cpu::max_split_rows);
  input.options = {.causal = true, .offset = 230};
  EXPECT_LE(worst_row(), contract);
}

TEST_P(BlockProducts, AQuerysLargeChannelLeavesItsSmallOnesTheirDigits) {
  for (int round = 0; round < 4; ++round) {
    alter(input.q, [](double x, Index, Index column) { return column == 40 ? x * 30 : x / 30; });
    alter(input.k, [&](double x, Index, Index column) { return column == 40 ? 0 : x * (round < 3 ? 30 : 1); });
    EXPECT_LE(worst_row(), allowed(1e-4)) << "round " << round;
  }
}

TEST_P(BlockProducts, HugeScoresMeetTheirMaximumInTheBackwardPass) {
  use_rows(cpu::max_block_rows);
  input.options.scale = 1e9;
  EXPECT_LE(worst_row(), tolerance(DType::float32, false));
  input.backward = true;
  const Values dq = run(input, cpu::backend).at("dq");
  EXPECT_TRUE(std::ranges::all_of(dq, [](double x) { return std::isfinite(x); }));
}

TEST_P(BlockProducts, ManyEqualSmallWeightsBesideALargeOne) {
  fill(input.q, [](Index) { return 0; });
  alter(v, [](double, Index row, Index column) { return row == 0 && column > 0 ? 0 : 1; });
  Values bias(key_count);
  for (const double lead : {11.1, 15.0, 16.7, 17.0}) {
    bias[0] = lead;
    input.options.bias = input.arrays.filled(DType::float32, {key_count}, bias);
    EXPECT_LE(worst_row(), allowed(1e-4)) << "a lead of " << lead;
  }
}

TEST_P(BlockProducts, TinyWeightsBesideAValueOfZeros) {
  fill(input.q, [](Index) { return 0; });
  alter(v, [](double x, Index row, Index) { return row == 0 ? 0 : 100 * x; });
  Values bias(key_count);
  for (const double lead : {65.0, 75.0, 82.0}) {
    bias[0] = lead;
    input.options.bias = input.arrays.filled(DType::float32, {key_count}, bias);
    EXPECT_LE(worst_row(), allowed(tolerance(DType::float32, false))) << "a lead of " << lead;
  }
}

TEST_P(BlockProducts, ValuesThatCancelInOtherSplits) {
  constexpr Index half = key_count / 2;
  for (const Index rows : row_counts) {
    use_rows(rows);
    const Values old = values_of(v);
    // Every third row weighs all the keys almost alike, and so its output is a hundredth of the others'.
    alter(input.q, [](double x, Index row, Index) { return row % 3 == 0 ? x / 100 : x; });
    alter(v,
          [&](double x, Index row, Index column) { return row < half ? x : -old[(row - half) * channels + column]; });
    EXPECT_LE(worst_row(), rows > cpu::max_block_rows ? contract : allowed(1e-4)) << rows << " rows";
  }
}

TEST_P(BlockProducts, ValuesThatCancelByAThousandTimesAreAsAccurateAsInFloat32) {
  alter(input.q, [](double x, Index, Index) { return x / 1000; });
  constexpr Index half = key_count / 2;
  std::memcpy(block_of(v, half, 0), block_of(v, 0, 0), bytes_of_blocks(GetParam(), half * channels));
  for (Index block = 0; block < half * channels / block_size; ++block) {
    block_of(v, half, block)[1] ^= std::byte{0x80};
    if (find_format(GetParam())->has_minimum) block_of(v, half, block)[3] ^= std::byte{0x80};
  }
  EXPECT_LE(worst_row(), 3e-4);
}

// Such numbers have the largest norms that their scales allow, so nothing but the true norm bounds their errors.
TEST_P(BlockProducts, NumbersOfOneMagnitude) {
  for (const Index rows : row_counts) {
    for (const double magnitude : {1.0, 8.0}) {
      use_rows(rows);
      alter(input.k, [&](double x, Index, Index) { return std::copysign(magnitude, x); });
      alter(v, [](double x, Index, Index) { return std::copysign(1.0, x); });
      EXPECT_LE(worst_row(), contract) << rows << " rows, keys of " << magnitude;
    }
  }
}

TEST_P(BlockProducts, OneChannelOfTheValuesDwarfsTheRest) {
  for (const Index rows : row_counts) {
    for (const double factor : {6.0, 100.0}) {
      use_rows(rows);
      alter(v, [&](double x, Index, Index column) { return column == 70 ? x * factor : x; });
      EXPECT_LE(worst_row(), contract) << rows << " rows, " << factor << " times";
    }
  }
}

// The values take float32 here, so only the scores are rounded. Longer queries have larger errors.
TEST_P(BlockProducts, ErrorsOfTheScoresWhereTheValuesCancel) {
  for (const DType type : {GetParam(), DType::q8_0, DType::float16}) {
    for (const Index rows : {2, 7}) {
      for (const double length : {1.0, 3.0, 8.0}) {
        use_rows(rows);
        alter(input.q, [&](double x, Index, Index) { return x * length; });
        // One channel dwarfs the rest, and the first row's output has next to nothing of it.
        const Values plain = values_of(v);
        const double mean = output()[70];
        input.v = v = is_quantized(type) ? in_blocks(v.shape, plain, type) : input.arrays.filled(type, v.shape);
        fill(v, [&](Index index) { return index % channels == 70 ? 1000 * (plain[index] - mean) : plain[index]; });
        EXPECT_LE(worst_row(), contract) << rows << " rows, " << length << " times as long";
      }
    }
  }
}

TEST_P(BlockProducts, AHugeBiasGetsTheScoresThatTheBackwardPassComputes) {
  for (const Index rows : row_counts) {
    use_rows(rows);
    input.options = {.bias = input.arrays.filled(DType::float32, {key_count}, Values(key_count, -3e7)), .scale = 0.25};
    const Values rounded = output();
    input.lse = true;
    EXPECT_LE(worst_row_error(rounded, output(), channels), 1e-5) << rows << " rows";
  }
}

TEST_P(BlockProducts, OneLargeValueCostsNothingToRowsThatCannotSeeIt) {
  input.options = {.causal = true, .offset = key_count - 7};
  Values before = output();
  const Values large(channels, 5e4);
  std::memcpy(block_of(v, key_count - 1, 0), in_blocks({channels}, large).data, block_bytes(GetParam()));
  EXPECT_LE(worst_row(), allowed(tolerance(DType::float32, false)));
  Values after = output();
  before.resize(6 * channels), after.resize(6 * channels);
  EXPECT_TRUE(same_bits(before, after));
}

// The last key that a row sees ends its last tile, and ALiBi counts its distances from there.
TEST_P(BlockProducts, WhatAMaskOrBiasSaysOfPaddingChangesNoBits) {
  constexpr Index length = 128;
  input.options = {.offset = length - 7, .alibi = input.arrays.filled(DType::float32, {1}, {0.013})};
  for (const bool is_bias : {false, true}) {
    Values option(key_count, 1);
    std::fill_n(option.begin() + length - 20, 20, is_bias ? -infinity : 0);
    const MutableTensorView all = input.arrays.filled(is_bias ? DType::float32 : DType::boolean, {key_count}, option);
    Case alone;
    alone.q = input.q, alone.k = sliced(input.k, 1, {0, length}), alone.v = sliced(v, 1, {0, length});
    alone.lse = false;
    input.options.mask.reset(), input.options.key_lengths.reset();
    alone.options = input.options;
    (is_bias ? alone.options.bias : alone.options.mask) = sliced(all, 0, {0, length});
    (is_bias ? input.options.bias : input.options.mask) = all;
    input.options.key_lengths = input.arrays.filled(DType::int32, {}, {length});
    EXPECT_TRUE(same_bits(output(), run(alone, cpu::backend).at("output"))) << (is_bias ? "bias" : "mask");
  }
}

TEST_P(BlockProducts, BlocksThatNoQuantizerWrites) {
  for (const MutableTensorView& view : {input.k, v}) {
    for (Index row = 0; row < key_count; row += 70) {
      // The lowest integer, and in every other tile a scale of the other sign.
      std::byte* block = block_of(view, row, 1);
      block[block_bytes(GetParam()) - 1] = std::byte{0x80};
      if (row % 140 == 0) block[1] ^= std::byte{0x80};
    }
  }
  EXPECT_LE(worst_row(), allowed(tolerance(DType::float32, false)));
}

TEST_P(BlockProducts, TheLargestIntegersOverflowNoSum) {
  for (const int byte : {0x00, 0x7f, 0x80, 0xff}) {
    const Index header = (find_format(GetParam())->has_minimum ? 2 : 1) * scale_bytes;
    for (const MutableTensorView& view : {input.k, v}) {
      for (Index block = 0; block < key_count * channels / block_size; ++block) {
        std::memset(block_of(view, 0, block), 0, header);
        write_number(block_of(view, 0, block), DType::float16, 0.01);
        std::memset(block_of(view, 0, block) + header, block % 7 == 3 ? 0x55 : byte, block_bytes(GetParam()) - header);
      }
    }
    // Beside a largest number of 1, the two lower digits of these are −128 and 127.
    alter(input.q, [](double, Index row, Index column) {
      return 0.01 * (column == 0 ? 1 : (row % 2 == 0 ? -4'096'128 : 4'095'871) / 4'161'400.0);
    });
    EXPECT_LE(worst_row(), allowed(2e-5)) << byte;
  }
}

TEST_P(BlockProducts, ScalesThatAreNotFinite) {
  Values visible(key_count, 1);
  visible[131] = 0;
  const MutableTensorView mask = input.arrays.filled(DType::boolean, {key_count}, visible);
  const auto is_nan = [](double x) { return std::isnan(x); };
  input.options.mask = mask;
  const Values clean = output();
  for (const double poison : {not_a_number, infinity, -infinity}) {
    std::byte* block = block_of(input.k, 131, 2);
    write_number(block, DType::float16, poison);
    input.options.mask = mask;
    EXPECT_TRUE(same_bits(output(), clean));
    input.options.mask.reset();
    EXPECT_TRUE(std::ranges::all_of(output(), is_nan));
  }
  use_rows(1);
  write_number(block_of(v, 131, 2), DType::float16, not_a_number);
  EXPECT_EQ(std::ranges::count_if(output(), is_nan), block_size);
}

TEST_P(BlockProducts, QueriesAtTheEndsOfTheirRange) {
  input.options.softcap = 30;
  for (const double number : {0.0, 1e-36, 1e23, 1e34, infinity, not_a_number}) {
    alter(input.q, [](double x, Index row, Index) { return row == 2 ? 0 : x; });
    alter(input.q, [&](double x, Index row, Index column) { return row == 2 && column == 3 ? number : x; });
    EXPECT_LE(worst_row(), allowed(tolerance(DType::float32, false))) << number;
  }
}

}  // namespace
}  // namespace headwise::test
