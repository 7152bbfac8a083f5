// Data on which 16-bit products are apt to lose digits. The contract's accuracy must hold for each row.
#include <gtest/gtest.h>

#include <algorithm>
#include <string_view>

#include "cases.h"
#include "engine/core/views.h"
#include "engine/cpu/backend.h"
#include "engine/reference/reference.h"

namespace headwise::test {
namespace {

constexpr Index length = 260;
constexpr Index size = 64;

class Narrow : public testing::TestWithParam<DType> {
 protected:
  Narrow() : input(plain_case({{}, 1, 1, length, length, size, size}, GetParam())) {
    input.lse = input.backward = false;
  }

  [[nodiscard]] Values output() const { return run(input, cpu::backend).at("output"); }

  /// What the exact products give.
  [[nodiscard]] Values rounded_wide_output() {
    const MutableTensorView wide = input.arrays.filled(DType::float32, input.q.shape);
    attention(input.q, input.k, v, {.output = wide});
    return values_of(input.arrays.filled(GetParam(), input.q.shape, values_of(wide)));
  }

  void expect_accurate_rows() const {
    const Values exact = run(input, reference::backend).at("output");
    EXPECT_LE(worst_row_error(output(), exact, size), tolerance(GetParam(), false));
  }

  void expect_accurate_rows_and_gradients() {
    expect_accurate_rows();
    input.backward = true;
    EXPECT_EQ(mismatches(input, cpu::backend), "");
  }

  Case input;
  MutableTensorView v = input.v.value_or(MutableTensorView());
};

INSTANTIATE_TEST_SUITE_P(Types, Narrow, testing::Values(DType::bfloat16, DType::float16));

TEST_P(Narrow, KeyChannelWithALargeMean) {
  alter(input.k, [](double x, Index, Index column) { return column == 5 ? x + 12 : x; });
  expect_accurate_rows_and_gradients();
}

TEST_P(Narrow, LongQueriesAndKeys) {
  for (const double scale : {0.3, 0.5, 2.0, 4.0, 100.0}) {
    input.options.scale = scale;
    expect_accurate_rows();
  }
}

// Rounded alike, their errors would add up where the values themselves cancel.
TEST_P(Narrow, ValuesWithOnlyTwoLevels) {
  for (const double level : {0.9995, 0.997, 0.99}) {
    alter(v, [&](double x, Index, Index) { return x > 0 ? level : -1; });
    expect_accurate_rows();
  }
}

TEST_P(Narrow, OneLargeValueCostsNothingToRowsThatCannotSeeIt) {
  input.options.causal = true;
  Values before = output();
  alter(v, [](double x, Index row, Index) { return row == 200 ? 300 * x : x; });
  expect_accurate_rows_and_gradients();
  Values after = output();
  before.resize(200 * size), after.resize(200 * size);
  EXPECT_TRUE(same_bits(before, after));
}

TEST_P(Narrow, OneLargeElementOfAValue) {
  alter(v, [](double x, Index row, Index column) { return row == 200 && column == 9 ? 300 : x; });
  expect_accurate_rows_and_gradients();
}

TEST_P(Narrow, ValueChannelThatDwarfsTheRest) {
  for (int round = 0; round < 4; ++round) {
    alter(v, [](double x, Index, Index column) { return column == 9 ? 4 * x : x; });
    expect_accurate_rows();
  }
}

TEST_P(Narrow, RowsThatAreComputedAgainHaveTheSameBitsInAnyBlock) {
  // The channel grows after the first values, so no forecast is made, and the flagged rows lie scattered.
  alter(v, [](double x, Index row, Index column) { return row >= 64 && column == 9 ? 30 * x : x; });
  input.options.dropout = 0.1;
  input.options.seed = 1;
  expect_accurate_rows();
  for (const double poison : {1.0, not_a_number}) {
    alter(v, [&](double x, Index row, Index column) { return row == 230 && column == 3 ? poison : x; });
    for (const bool causal : {false, true}) {
      input.options.causal = causal;
      const Values alone = run(input, cpu::backend, {.threads = 1}).at("output");
      EXPECT_TRUE(same_bits(alone, run(input, cpu::backend, {.threads = 7}).at("output")));
    }
  }
}

TEST_P(Narrow, ValuesThatAreForecastToCancelTakeFloat32AtOnce) {
  alter(v, [](double x, Index, Index column) { return column == 9 ? 100 * x : x; });
  EXPECT_TRUE(same_bits(output(), rounded_wide_output()));
}

TEST_P(Narrow, HiddenValuesHaveNoSayInTheForecast) {
  Values visible(length, 1);
  std::fill(visible.begin() + 1, visible.begin() + 60, 0);
  input.options.mask = input.arrays.filled(DType::boolean, {length}, visible);
  const Values before = output();
  alter(v, [&](double x, Index row, Index column) { return visible[row] == 0 && column == 9 ? 100 * x : x; });
  EXPECT_TRUE(same_bits(before, output()));
}

TEST_P(Narrow, TinyFirstValueThatTakesMostOfTheWeight) {
  alter(v, [](double x, Index row, Index) { return row == 0 ? x / 1000 : x; });
  for (const double lead : {0, 6, 10}) {
    Values bias(length);
    bias[0] = lead;
    input.options.bias = input.arrays.filled(DType::float32, {length}, bias);
    expect_accurate_rows();
  }
}

TEST_P(Narrow, ManyEqualSmallWeightsBesideALargeOne) {
  fill(input.q, [](Index) { return 0; });
  alter(v, [](double, Index, Index column) { return std::sin(column); });
  Values bias(length);
  for (const double lead : {10.0, 11.1, 11.5}) {
    bias[0] = lead;
    input.options.bias = input.arrays.filled(DType::float32, {length}, bias);
    expect_accurate_rows();
  }
}

TEST_P(Narrow, ValuesThatCancel) {
  const Values old = values_of(v);
  alter(input.q, [](double x, Index, Index) { return x / 30; });
  alter(v, [&](double x, Index row, Index column) { return row % 2 == 0 ? x : -old[(row - 1) * size + column]; });
  expect_accurate_rows();
}

TEST_P(Narrow, NumbersAtTheEndsOfTheirRange) {
  const double step = GetParam() == DType::bfloat16 ? 1e25 : 1e3;
  alter(input.q, [&](double x, Index, Index) { return x * step; });
  alter(input.k, [&](double x, Index, Index) { return x / step; });
  alter(v, [&](double x, Index, Index) { return x * step; });
  expect_accurate_rows();
  alter(v, [&](double x, Index, Index) { return x / step / step; });
  expect_accurate_rows();
}

TEST_P(Narrow, AHugeBiasLeavesEachRowsWeightsSummingToOne) {
  input.options.bias = input.arrays.filled(DType::float32, {1, 1}, {-3e7});
  input.output_gradient = 1;
  input.backward = true;
  const Values dv = run(input, cpu::backend).at("dv");
  double total = 0;
  for (const double value : dv) total += value;
  EXPECT_NEAR(total / (length * size), 1, GetParam() == DType::bfloat16 ? 1e-3 : 5e-5);
}

TEST_P(Narrow, HiddenKeysThatAreNotFiniteChangeNothing) {
  Values visible(length, 1);
  visible[0] = visible[131] = visible[length - 1] = 0;
  input.options.mask = input.arrays.filled(DType::boolean, {length}, visible);
  input.backward = true;
  const Results clean = run(input, cpu::backend);
  for (const double poison : {not_a_number, infinity}) {
    alter(input.k, [&](double x, Index row, Index column) { return visible[row] == 0 && column == 3 ? poison : x; });
    EXPECT_EQ(run(input, cpu::backend), clean);
  }
}

TEST_P(Narrow, NumbersThatAreNotFiniteReachTheRowsThatSeeThem) {
  input.options.softcap = 30;
  for (const MutableTensorView& tensor : {input.q, input.k, v}) {
    for (const double poison : {infinity, not_a_number, 1.0}) {
      alter(tensor, [&](double x, Index row, Index column) { return row == 140 && column == 3 ? poison : x; });
      EXPECT_LE(relative_error(output(), run(input, reference::backend).at("output")), tolerance(GetParam(), false));
    }
  }
}

TEST_P(Narrow, PaddingDoesNotChangeASequencesBits) {
  for (const Index keys : {50, 97, 201}) {
    input.options.key_lengths = input.arrays.filled(DType::int32, {}, {static_cast<double>(keys)});
    Case alone;
    alone.q = input.q, alone.k = sliced(input.k, 1, {0, keys}), alone.v = sliced(v, 1, {0, keys});
    alone.lse = false;
    EXPECT_TRUE(same_bits(output(), run(alone, cpu::backend).at("output"))) << keys << " keys";
  }
}

TEST_P(Narrow, TheProductThatIsNamedIsTheOneThatRuns) {
  const BuildInfo info = build_info();
  const std::string_view name = GetParam() == DType::float16 ? info.float16_product : info.bfloat16_product;
  EXPECT_EQ(same_bits(output(), rounded_wide_output()), name == "float32" || name == "float16");
  if (name != "float16") return;
  // That one rounds nothing. It shows by scaling the scores, where float32 scales the queries.
  const auto widened = [&](const MutableTensorView& x) {
    return input.arrays.filled(DType::float32, x.shape, values_of(x));
  };
  const MutableTensorView outputs[] = {widened(input.q), widened(input.q)};
  attention(input.q, input.k, v, {.output = outputs[0]}, {.scale = 0.1});
  attention(widened(input.q), widened(input.k), widened(v), {.output = outputs[1]}, {.scale = 0.1});
  EXPECT_FALSE(same_bits(values_of(outputs[0]), values_of(outputs[1])));
}

TEST_P(Narrow, AWideOutputHasTheAccuracyOfFloat32) {
  const MutableTensorView wide = input.arrays.filled(DType::float32, input.q.shape);
  attention(input.q, input.k, v, {.output = wide});
  EXPECT_LE(relative_error(values_of(wide), run(input, reference::backend).at("output")),
            tolerance(DType::float32, false));
}

/// So few rows have their keys split between tasks. Only AMX multiplies them in 16 bits.
class NarrowFewRows : public testing::TestWithParam<Index> {
 protected:
  static constexpr Index half = 550;

  /// Each key comes again in another split, with nearly the opposite value. No split can see that they cancel.
  void cancel_across_splits() {
    const Values keys = values_of(input.k);
    const Values values = values_of(v);
    alter(input.k, [&](double, Index row, Index column) { return keys[row % half * size + column]; });
    alter(v, [&](double x, Index row, Index column) {
      return row < half ? x : x / 50 - values[(row - half) * size + column];
    });
  }

  Case input = plain_case({{}, 1, 1, GetParam(), 2 * half, size, size}, DType::bfloat16);
  MutableTensorView v = input.v.value_or(MutableTensorView());
};

INSTANTIATE_TEST_SUITE_P(Rows, NarrowFewRows, testing::Values(11, 33, 64));

TEST_P(NarrowFewRows, ValuesThatCancelAcrossSplits) {
  cancel_across_splits();
  const Values output = run(input, cpu::backend, {.threads = 1}).at("output");
  EXPECT_LE(worst_row_error(output, run(input, reference::backend).at("output"), size),
            tolerance(DType::bfloat16, false));
  EXPECT_TRUE(same_bits(output, run(input, cpu::backend, {.threads = 7}).at("output")));
}

// The last bit of such a score is worth a large share of its weight.
TEST_P(NarrowFewRows, TheBackwardPassMeetsTheScoresOfRowsThatWereComputedAgain) {
  cancel_across_splits();
  input.options.scale = 1e5 / 3;
  input.output_gradient = 1;
  input.backward = true;
  const Values dv = run(input, cpu::backend).at("dv");
  double total = 0;
  for (const double value : dv) total += value;
  EXPECT_NEAR(total / static_cast<double>(GetParam() * size), 1, 1e-3);
}

TEST_P(NarrowFewRows, PaddingDoesNotChangeASequencesBits) {
  input.lse = input.backward = false;
  for (const Index keys : {50, 201, 256, 700}) {
    input.options.key_lengths = input.arrays.filled(DType::int32, {}, {static_cast<double>(keys)});
    Case alone;
    alone.q = input.q, alone.k = sliced(input.k, 1, {0, keys}), alone.v = sliced(v, 1, {0, keys});
    alone.lse = false;
    EXPECT_TRUE(same_bits(run(input, cpu::backend).at("output"), run(alone, cpu::backend).at("output"))) << keys;
  }
}

TEST_P(NarrowFewRows, OnlyAmxRoundsTheWeights) {
  input.lse = input.backward = false;
  const MutableTensorView wide = input.arrays.filled(DType::float32, input.q.shape);
  attention(input.q, input.k, v, {.output = wide});
  const Values rounded = values_of(input.arrays.filled(DType::bfloat16, input.q.shape, values_of(wide)));
  EXPECT_EQ(same_bits(run(input, cpu::backend).at("output"), rounded),
            std::string_view(build_info().bfloat16_product) != "amx");
}

}  // namespace
}  // namespace headwise::test
