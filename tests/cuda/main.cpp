// The CUDA kernels against the reference, on the shared generator's cases and on larger ones.
#include <algorithm>
#include <cfloat>
#include <iostream>

#include "cases.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "engine/cuda/library.h"
#include "staging.h"

namespace headwise::test {
namespace {

/// Null where the kernels are to use the tests' own memory.
const Allocations* staged = nullptr;

/// `run(problem, launch, mode)` is one of the library's passes, on the operands `others`. The workspace has its exact
/// size, and holds NaN.
template <class Run>
void on_device(Problem problem, bool deterministic, std::vector<Operand*> others, const Run& run) {
  Staging staging(staged);
  others.insert(others.end(), {&problem.q, &problem.k, &problem.v, &problem.mask, &problem.bias, &problem.alibi,
                               &problem.sinks, &problem.offsets, &problem.key_lengths, &problem.segments});
  for (Operand* operand : others) operand->data = staging.moved(operand->data);
  std::pmr::vector<Index> rows;
  if (problem.selected_queries != nullptr) {
    rows.assign(problem.selected_queries, problem.selected_queries + problem.rows);
    problem.selected_queries = staging.moved(rows.data());
  }
  cuda::Launch launch{.deterministic = deterministic};
  std::pmr::vector<std::byte> workspace(run(problem, launch, cuda::Mode::measure), std::byte{0xff});
  launch.workspace = {staging.moved(workspace.data()), workspace.size()};
  run(problem, launch, cuda::Mode::run);
  wait_for_kernels();
  staging.copy_back();
}

template <bool Deterministic>
constexpr Backend backend{
    [](const Problem& given, const ForwardResults& wanted, Team&) {
      ForwardResults results = wanted;
      on_device(given, Deterministic, {&results.output, &results.lse, &results.statistics},
                [&](const Problem& problem, const cuda::Launch& launch, cuda::Mode mode) {
                  return headwise_cuda_library()->forward(problem, results, launch, mode);
                });
    },
    [](const Problem& given, const BackwardInputs& saved, const Gradients& wanted, Team&) {
      BackwardInputs inputs = saved;
      Gradients gradients = wanted;
      Staging staging(staged);
      for (auto* view : {&gradients.q, &gradients.k, &gradients.v, &gradients.bias, &gradients.sinks}) {
        if (*view) (*view)->data = staging.moved((*view)->data);
      }
      on_device(given, Deterministic,
                {&inputs.output, &inputs.statistics, &inputs.output_gradient, &inputs.lse_gradient},
                [&](const Problem& problem, const cuda::Launch& launch, cuda::Mode mode) {
                  return headwise_cuda_library()->backward(problem, inputs, gradients, launch, mode);
                });
      staging.copy_back();
    }};

int checks = 0;
int failures = 0;

void expect(bool holds, const std::string& claim) {
  ++checks;
  if (holds) return;
  ++failures;
  std::cout << "FAILED: " << claim << '\n';
}

void expect_matches_reference(const Case& input) {
  const std::string faults = mismatches(input, input.seed % 4 == 3 ? backend<true> : backend<false>);
  expect(faults.empty(), faults);
}

void random_cases() {
  for (std::uint64_t seed = 0; seed < case_count(300); ++seed) {
    const Case input = random_case(4'000'000 + seed, seed % 5 == 0, max_device_head_size);
    if (input.q.dtype != DType::float64) expect_matches_reference(input);
  }
}

/// The generator's cases are too small to give each tile kernel several blocks and steps.
void every_kernel_on_several_tiles() {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const Index size : {64, 104, 256}) {
      for (const Sizes& sizes : {Sizes{{1}, 2, 1, 140, 150, size, size}, Sizes{{1}, 4, 1, 2, 900, size, size}}) {
        Case input = plain_case(sizes, dtype);
        input.description = std::string(to_string(dtype)) + to_string(input.q.shape);
        input.options = {.causal = true, .offset = sizes.keys - sizes.queries};
        if (dtype == DType::float16) {
          Random random(3);
          input.options.bias = input.arrays.normal(dtype, {sizes.queries, sizes.keys}, random);
          input.options.window.left = sizes.keys * 2 / 3;
          input.options.dropout = 0.2;
          input.options.seed = 1;
        }
        expect_matches_reference(input);
      }
    }
  }
}

void scores_that_keep_rising() {
  for (const DType dtype : {DType::float16, DType::float32}) {
    Case input = plain_case({{4}, 1, 1, 3, 400, 8, 8}, dtype);
    const MutableTensorView bias = input.arrays.filled(DType::float32, {400});
    fill(bias, [](Index key) { return static_cast<double>(key - 400) / 25; });
    input.options.bias = bias;
    input.description = "a maximum that lags by up to its margin";
    expect_matches_reference(input);
  }
}

void long_sums_in_float32() {
  Case input = plain_case({{4}, 1, 1, 1, 8000, 8, 8});
  fill(input.v.value_or(input.k), [](Index index) { return 1 + static_cast<double>(index % 7) / 9; });
  input.description = "values of one sign, which a truncating sum would lose";
  expect_matches_reference(input);
}

bool all_are(const Values& values, const std::function<bool(double)>& predicate) {
  return !values.empty() && std::ranges::all_of(values, predicate);
}

/// On the tile kernels, and with `size` 300 on the plain ones.
void hazards(DType dtype, Index size) {
  const std::string on = " in " + std::string(to_string(dtype)) + " at size " + std::to_string(size);
  const auto is = [](double expected) { return [=](double x) { return std::abs(x - expected) <= 1e-6 * expected; }; };
  const auto is_finite = [](double x) { return std::isfinite(x); };

  Case lowest = plain_case({{}, 1, 1, 4, 4, size, 1}, dtype);
  lowest.v = lowest.arrays.filled(dtype, {4, 1}, {1, 2, 3, 10});
  lowest.options.bias = lowest.arrays.filled(DType::float64, {4}, {-DBL_MAX});
  lowest.output_gradient = 1;
  const Results mean = run(lowest, backend<false>);
  expect(all_are(mean.at("output"), is(4)) && all_are(mean.at("dv"), is(1)), "the lowest bias gives the mean" + on);

  Case huge = plain_case({{}, 1, 1, 1, 1, size, size}, dtype);
  for (const MutableTensorView& x : {huge.q, huge.k, huge.v.value_or(huge.k)}) fill(x, [](Index) { return 133'120; });
  huge.output_gradient = 1;
  const Results alone = run(huge, backend<false>);
  expect(all_are(alone.at("output"), is(133'120)) && all_are(alone.at("dv"), is(1)), "one huge key gives v" + on);

  Case unread = plain_case({{1}, 1, 1, 3, 100, size, size}, dtype);
  unread.options.key_lengths = unread.arrays.filled(DType::int32, {1}, {70});
  for (const MutableTensorView& x : {unread.k, unread.v.value_or(unread.k)}) {
    fill(sliced(x, 2, {70, 100}), [](Index) { return not_a_number; });
  }
  for (const auto& [name, values] : run(unread, backend<false>)) {
    expect(all_are(values, is_finite), concatenate("NaN past key_lengths is not read for ", name, on));
  }

  Case masked = plain_case({{}, 1, 1, 3, 5, size, size}, dtype);
  masked.options.mask = masked.arrays.filled(DType::boolean, {5}, {1, 1, 0, 1, 1});
  fill(sliced(masked.k, 1, {2, 3}), [](Index) { return not_a_number; });
  expect(all_are(run(masked, backend<false>).at("output"), is_finite), "NaN in a hidden key stays out" + on);
  fill(masked.q, [](Index) { return not_a_number; });
  expect(all_are(run(masked, backend<false>).at("output"), [](double x) { return std::isnan(x); }),
         "NaN in q shows" + on);
}

void infinities(DType dtype, Index size) {
  const std::string on = " in " + std::string(to_string(dtype)) + " at size " + std::to_string(size);
  Case input = plain_case({{}, 1, 1, 3, 5, size, 2}, dtype);
  input.v = input.arrays.filled(dtype, {5, 2}, {infinity, -infinity, 1, 2, 3, 4, 5, 6, 7, 8});
  expect(all_are(run(input, backend<false>).at("output"), [](double x) { return std::isinf(x); }),
         "an infinite value gives an infinite output" + on);
  input.v = input.arrays.filled(dtype, {5, 2}, {1});
  fill(input.q, [](Index) { return 1; });
  fill(sliced(input.k, 1, {2, 3}), [](Index) { return -infinity; });
  expect(all_are(run(input, backend<false>).at("output"), [](double x) { return std::abs(x - 1) < 0.01; }),
         "a key whose score is minus infinity gets no weight" + on);
}

void all_hazards() {
  for (const Index size : {16, 300}) {
    for (const DType dtype : {DType::bfloat16, DType::float32}) {
      hazards(dtype, size);
      infinities(dtype, size);
    }
  }
  Case largest = plain_case({{}, 1, 1, 1, 1, 8, 1});
  largest.v = largest.arrays.filled(DType::float32, {1, 1}, {3.4025e38});
  expect(std::abs(run(largest, backend<false>).at("output")[0] / 3.4025e38 - 1) < 1e-6, "a huge value stays finite");
}

void the_public_interface() {
  Case input = plain_case({{1}, 2, 1, 1, 600, 8, 8});
  input.options = {.dropout = 0.5, .seed = 11};
  const Values expected = run(input, backend<false>).at("output");
  input.options.seed = 0;
  const cuda::Inputs inputs{input.q, input.k, input.v, input.options};
  const Outputs outputs{input.arrays.filled(DType::float32, input.q.shape)};
  const std::pmr::vector<Index> seed{11};
  std::pmr::vector<std::byte> workspace(cuda::forward_workspace(inputs, outputs));
  const std::string error = error_of([&] { cuda::forward(inputs, outputs, {}); });
  expect(error.starts_with("the workspace has 0 bytes"), "too little workspace is refused: " + error);
  cuda::forward(inputs, outputs, {.workspace = workspace, .seed = seed.data()});
  wait_for_kernels();
  expect(same_bits(values_of(outputs.output), expected), "a seed on the device gives the same pattern");
}

}  // namespace
}  // namespace headwise::test

/// With the argument `managed`, the kernels work in memory that the host shares.
int main(int count, char** arguments) try {
  using namespace headwise;
  using namespace headwise::test;
  share_memory_with_kernels();
  static Allocations allocations;
  std::pmr::set_default_resource(&allocations);
  if (count < 2 || std::string_view(arguments[1]) != "managed") staged = &allocations;
  const std::pair<const char*, void (*)()> groups[] = {
      {"the public interface", the_public_interface},   {"hazards", all_hazards},
      {"rising scores", scores_that_keep_rising},       {"long sums", long_sums_in_float32},
      {"several tiles", every_kernel_on_several_tiles}, {"random cases", random_cases}};
  for (const auto& [name, group] : groups) {
    try {
      group();
    } catch (const std::exception& error) {
      expect(false, concatenate(name, ": ", error.what()));
    }
  }
  std::cout << checks - failures << " of " << checks << " checks passed.\n";
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cout << "error: " << error.what() << '\n';
  return 1;
}
