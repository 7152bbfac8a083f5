#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "cases.h"
#include "core/element.h"
#include "core/views.h"
#include "cpu/backend.h"
#include "reference/reference.h"

namespace headwise::test {
namespace {

/// HEADWISE_TEST_CASES sets how many: more for a long soak, fewer under an emulator.
std::uint64_t case_count() {
  const char* count = std::getenv("HEADWISE_TEST_CASES");
  return count != nullptr ? std::stoull(count) : 800;
}

/// The contract's accuracy.
double tolerance(DType dtype, bool gradient) {
  switch (dtype) {
    case DType::float64:
      return gradient ? 1e-12 : 1e-13;
    case DType::float16:
      return gradient ? 3e-3 : 1e-3;
    case DType::bfloat16:
      return gradient ? 2e-2 : 8e-3;
    default:
      return gradient ? 2e-5 : 5e-6;
  }
}

/// The size of the terms that make up a result. A result that cancels to less, such as dq when a row sees one
/// key, is judged against them.
double size_of_terms(const Case& input, const std::string& name, const Results& expected) {
  if (name == "output" || name == "dv") return 0.1;
  if (name == "lse") return 1;
  double squares = 0;
  for (const double value : expected.at("output")) squares += value * value;
  return std::max(1.0, std::sqrt(squares) * (input.q.strides[-2] == 0 ? 4 : 1) / 2);
}

void expect_matches_reference(const Case& input) {
  const Results expected = run(input, reference::backend);
  for (const auto& [name, actual] : run(input, cpu::backend)) {
    const bool gradient = name[0] == 'd';
    double allowed = tolerance(name == "lse" ? compute_type(input.q.dtype) : input.q.dtype, gradient);
    for (const auto& [own_name, argument] : {std::pair{"dbias", input.options.bias}, {"dsinks", input.options.sinks}}) {
      if (argument && name == own_name) allowed = std::max(allowed, tolerance(argument->dtype, true));
    }
    EXPECT_LE(relative_error(actual, expected.at(name), size_of_terms(input, name, expected)), allowed)
        << name << " of case " << input.seed << ": " << input.description;
  }
}

void expect_same_bits_on_any_threads(const Case& input) {
  const Results alone = run(input, cpu::backend, {.threads = 1});
  for (const int threads : {2, 7}) {
    for (const auto& [name, values] : run(input, cpu::backend, {.threads = threads})) {
      EXPECT_TRUE(same_bits(values, alone.at(name)))
          << name << " on " << threads << " threads, case " << input.seed << ": " << input.description;
    }
  }
}

TEST(RandomCases, AttentionMatchesTheReference) {
  for (std::uint64_t seed = 0; seed < case_count(); ++seed) expect_matches_reference(random_case(seed, false));
}

TEST(RandomCases, WeightsMatchTheReference) {
  for (std::uint64_t seed = 0; seed < case_count() / 3; ++seed)
    expect_matches_reference(random_case(1'000'000 + seed, true));
}

TEST(RandomCases, BitsDoNotDependOnThreads) {
  for (std::uint64_t seed = 0; seed < case_count() / 4; ++seed)
    expect_same_bits_on_any_threads(random_case(2'000'000 + seed, seed % 4 == 0));
}

// Few long units take the backward pass's grid of cells on several threads, and whole chains on one.
TEST(LongUnits, MatchTheReferenceWithTheSameBitsOnAnyThreads) {
  for (const Dims& bias_shape : {Dims{290, 400}, Dims{2, 290, 400}, Dims{3, 1, 1, 400}, Dims{290, 1}}) {
    Case input = plain_case({{3}, 2, 1, 290, 400, 8, 5});
    Random random(5);
    input.options = {.bias = input.arrays.normal(DType::float32, bias_shape, random),
                     .causal = true,
                     .offset = 60,
                     .dropout = 0.2,
                     .seed = 9};
    input.description = "bias " + to_string(bias_shape);
    expect_matches_reference(input);
    expect_same_bits_on_any_threads(input);
  }
}

TEST(BatchMates, DoNotChangeASequencesBits) {
  for (const Index queries : {1, 20, 150}) {
    Case together = plain_case({{5}, 4, 2, queries, 900, 16, 16});
    together.options.key_lengths = together.arrays.filled(DType::int32, {5}, {333, 900, 1, 700, 64});
    together.output_gradient = 1;
    Case alone;
    alone.q = sliced(together.q, 0, {0, 1});
    alone.k = sliced(sliced(together.k, 0, {0, 1}), 2, {0, 333});
    alone.v = sliced(sliced(together.v.value_or(together.k), 0, {0, 1}), 2, {0, 333});
    alone.output_gradient = 1;
    const Results expected = run(alone, cpu::backend);
    Values actual = run(together, cpu::backend).at("output");
    actual.resize(expected.at("output").size());
    EXPECT_TRUE(same_bits(actual, expected.at("output"))) << queries << " queries";
  }
}

}  // namespace
}  // namespace headwise::test
