// Inputs that attention kernels are known to get wrong. Each runs on both the decode and the prefill kernel.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>

#include "cases.h"
#include "engine/core/views.h"
#include "engine/cpu/backend.h"
#include "engine/reference/reference.h"
#include "guarded_page.h"

namespace headwise::test {
namespace {

bool all_finite(const Values& values) {
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

bool all_equal(const Values& values, double expected) {
  return !values.empty() && std::ranges::count(values, expected) == std::ssize(values);
}

class Hazard : public testing::TestWithParam<Index> {
 protected:
  static Index queries() { return GetParam(); }

  static Case single_head(Index keys, Index size, DType dtype = DType::float32) {
    return plain_case({{}, 1, 1, queries(), keys, size, size}, dtype);
  }
};

INSTANTIATE_TEST_SUITE_P(Queries, Hazard, testing::Values(1, 20));

TEST_P(Hazard, LowestFiniteBiasGivesTheMeanOfTheValues) {
  for (const auto& [dtype, lowest] : {std::pair{DType::float32, double{-FLT_MAX}}, {DType::float64, -DBL_MAX}}) {
    Case input = single_head(4, 1);
    input.v = input.arrays.filled(DType::float32, {4, 1}, {1, 2, 3, 10});
    input.options.bias = input.arrays.filled(dtype, {4}, {lowest});
    input.output_gradient = 1;
    const Results results = run(input, cpu::backend);
    EXPECT_TRUE(all_equal(results.at("output"), 4));
    EXPECT_TRUE(all_equal(results.at("dv"), static_cast<double>(queries()) / 4));
  }
}

TEST_P(Hazard, SoftCapComesBeforeTheBias) {
  Case input = single_head(2, 1);
  fill(input.q, [](Index) { return 0; });
  input.v = input.arrays.filled(DType::float32, {2, 1}, {0, 1000});
  input.options = {.bias = input.arrays.filled(DType::float32, {2}, {0, -infinity}), .softcap = 1};
  EXPECT_TRUE(all_equal(run(input, cpu::backend).at("output"), 0));
}

TEST_P(Hazard, ConsecutiveQueryHeadsShareAKeyHead) {
  Case input = plain_case({{}, 4, 2, queries(), 1, 8, 1});
  input.v = input.arrays.filled(DType::float32, {2, 1, 1}, {0, 1});
  Values expected(2 * queries(), 0);
  expected.resize(4 * queries(), 1);
  EXPECT_EQ(run(input, cpu::backend).at("output"), expected);
}

TEST_P(Hazard, OneHugeKeyGivesItsValue) {
  Case input = single_head(1, 64, DType::bfloat16);
  input.v = input.k = input.arrays.filled(DType::bfloat16, {1, 64}, {133120});
  fill(input.q, [](Index) { return 133120; });
  input.output_gradient = 1;
  const Results results = run(input, cpu::backend);
  EXPECT_TRUE(all_equal(results.at("output"), 133120));
  EXPECT_TRUE(all_equal(results.at("dq"), 0));
  EXPECT_TRUE(all_equal(results.at("dv"), static_cast<double>(queries())));
}

TEST_P(Hazard, HugeScoresMeetTheirOwnMaximumInTheBackwardPass) {
  Case input = single_head(900, 24);
  input.options.scale = 1e9;
  input.output_gradient = 1;
  EXPECT_LE(relative_error(run(input, cpu::backend).at("dv"), run(input, reference::backend).at("dv")), 1e-6);
}

TEST_P(Hazard, NanInAQueryOrAVisibleKeyGivesNan) {
  for (const Index keys : {5, 1000}) {
    for (const bool in_query : {true, false}) {
      const Case input = single_head(keys, 8);
      fill(in_query ? input.q : sliced(input.k, 1, {keys - 2, keys - 1}), [](Index) { return not_a_number; });
      const Results results = run(input, cpu::backend);
      for (const double value : results.at("output")) ASSERT_TRUE(std::isnan(value));
    }
  }
}

TEST_P(Hazard, NanInAHiddenKeyReachesNeitherTheOutputNorTheGradients) {
  for (const bool by_mask : {true, false}) {
    Case input = single_head(9, 8);
    fill(sliced(input.k, 1, {4, 5}), [](Index) { return not_a_number; });
    input.options.softcap = 5;
    if (by_mask) input.options.mask = input.arrays.filled(DType::boolean, {9}, {1, 1, 1, 1, 0});
    if (!by_mask) input.options.bias = input.arrays.filled(DType::float32, {9}, {0, 1, 2, 3, -infinity});
    for (const auto& [name, values] : run(input, cpu::backend)) EXPECT_TRUE(all_finite(values)) << name;
  }
}

TEST_P(Hazard, ZeroAndNegativeScalesAreRightUnderACausalMask) {
  for (const double scale : {0.0, -1.0}) {
    Case input = single_head(25, 8);
    input.options = {.causal = true, .offset = 3, .scale = scale};
    EXPECT_LE(relative_error(run(input, cpu::backend).at("output"), run(input, reference::backend).at("output")), 5e-6);
  }
}

TEST_P(Hazard, Float32BiasOnFloat64InputsIsConverted) {
  Case input = single_head(32, 8, DType::float64);
  Random random(3);
  const MutableTensorView single = input.arrays.normal(DType::float32, {queries(), 32}, random);
  input.options.bias = single;
  const Values output = run(input, cpu::backend).at("output");
  input.options.bias = input.arrays.filled(DType::float64, single.shape, values_of(single));
  EXPECT_EQ(output, run(input, cpu::backend).at("output"));
}

TEST_P(Hazard, SteppedAndBroadcastViewsEqualTheirCopies) {
  Case views = single_head(7, 32);
  views.q.shape[-1] = views.k.shape[-1] = 16;
  views.q.strides[-1] = 2;
  views.k.strides[-2] = 0;
  views.v = views.k;
  Case copies;
  copies.q = copies.arrays.filled(DType::float32, views.q.shape, values_of(views.q));
  copies.v = copies.k = copies.arrays.filled(DType::float32, views.k.shape, values_of(views.k));
  EXPECT_EQ(run(views, cpu::backend), run(copies, cpu::backend));
}

TEST_P(Hazard, ARowThatSeesNothingGivesZerosAndTheSinksLogit) {
  Case input = single_head(6, 4);
  input.options.mask = input.arrays.filled(DType::boolean, {6}, {0});
  input.lse_gradient = true;
  for (const auto& [name, values] : run(input, cpu::backend))
    EXPECT_TRUE(all_equal(values, name == "lse" ? -infinity : 0)) << name;
  input.options.sinks = input.arrays.filled(DType::float32, {1}, {2.5});
  EXPECT_TRUE(all_equal(run(input, cpu::backend).at("lse"), 2.5));
}

TEST_P(Hazard, SinksOfTheHighestRankHaveAGradient) {
  Case input = single_head(6, 4);
  input.options.sinks = input.arrays.filled(DType::float32, {1, 1, 1, 1, 1, 1, 1, 1}, {2.5});
  EXPECT_EQ(mismatches(input, cpu::backend), "");
}

TEST_P(Hazard, KeysPastTheirLengthAreNeverRead) {
  const GuardedPage page;
  for (const Index size : {3, 16}) {
    Case input = single_head(40, size);
    input.k.data = page.end() - 5 * size * sizeof(float);
    input.v = input.k;
    input.options.key_lengths = input.arrays.filled(DType::int64, {}, {5});
    const Values dv = run(input, cpu::backend).at("dv");
    EXPECT_TRUE(all_equal({dv.begin() + 5 * size, dv.end()}, 0));
  }
}

TEST(Positions, KeyLengthsDoNotMoveTheOffset) {
  Case input = plain_case({{1}, 1, 1, 2, 8, 4, 4});
  input.v.reset();
  input.options = {.causal = true, .offset = 3, .key_lengths = input.arrays.filled(DType::int32, {1}, {5}), .scale = 0};
  const Values expected{0.25, 0.25, 0.25, 0.25, 0, 0, 0, 0, 0.2F, 0.2F, 0.2F, 0.2F, 0.2F, 0, 0, 0};
  EXPECT_EQ(run(input, cpu::backend).at("output"), expected);
}

// 65,536² pairs in each head: a 32-bit counter would give both heads the same pattern.
TEST(Dropout, DiffersBetweenHeadsAndAgreesBetweenPassesPast32Bits) {
  constexpr Index length = 65536;
  Case input;
  input.q = input.arrays.filled(DType::float32, {2, length, 1}, {0});
  input.k = input.q;
  input.v = input.arrays.filled(DType::float32, {2, length, 1}, {1});
  input.options = {.window = {0, 0}, .dropout = 0.5, .seed = 7};
  input.output_gradient = 1;
  const Results results = run(input, cpu::backend);
  const Values& kept = results.at("output");
  EXPECT_EQ(kept, results.at("dv"));
  double agreements = 0;
  for (Index row = 0; row < length; ++row) agreements += kept[row] == kept[length + row] ? 1 : 0;
  EXPECT_NEAR(agreements / length, 0.5, 0.01);
}

TEST(Conversions, EverySixteenBitNumberSurvivesARoundTrip) {
  std::vector<std::uint16_t> bits(65536);
  for (std::size_t index = 0; index < bits.size(); ++index) bits[index] = static_cast<std::uint16_t>(index);
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    Arrays arrays;
    const Dims shape{512, 1, 128};
    const TensorView v(static_cast<const void*>(bits.data()), dtype, shape, contiguous_strides(shape));
    const MutableTensorView zeros = arrays.filled(dtype, {1, 1}, {0});
    const MutableTensorView output = arrays.filled(dtype, shape);
    attention(zeros, zeros, v, {.output = output});
    const Values expected = values_of(v);
    const Values actual = values_of(output);
    for (std::size_t index = 0; index < bits.size(); ++index) {
      if (std::abs(expected[index]) < FLT_MIN) continue;  // float32's denormals are flushed
      ASSERT_TRUE(actual[index] == expected[index] || (std::isnan(actual[index]) && std::isnan(expected[index])))
          << index;
    }
  }
}

}  // namespace
}  // namespace headwise::test
