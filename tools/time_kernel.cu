// Times both passes on one bfloat16 shape, with no Python: time_kernel BATCH HEADS KV_HEADS QUERIES KEYS SIZE CAUSAL
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "headwise/cuda.h"

namespace {

using namespace headwise;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
T* allocate(std::size_t count) {
  T* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  return memory;
}

/// Zeros would run faster than real numbers do.
MutableTensorView random_tensor(const Dims& shape) {
  static std::minstd_rand generator;
  std::normal_distribution<float> normal;
  std::vector<std::uint16_t> values(element_count(shape));
  for (std::uint16_t& bits : values) bits = std::bit_cast<std::uint32_t>(normal(generator)) >> 16U;
  auto* memory = allocate<BFloat16>(values.size());
  check(cudaMemcpy(memory, values.data(), 2 * values.size(), cudaMemcpyHostToDevice));
  return {memory, shape};
}

template <class Pass>
void report(const char* name, double operations, const Pass& pass) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  std::vector<float> milliseconds(21);
  for (float& time : milliseconds) {
    pass();  // Keeps the device busy while the timed one is queued.
    check(cudaEventRecord(start));
    pass();
    check(cudaEventRecord(stop));
    check(cudaEventSynchronize(stop));
    check(cudaEventElapsedTime(&time, start, stop));
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  const float median = milliseconds[milliseconds.size() / 2];
  std::printf("%-9s %8.3f ms %6.1f TFLOP/s\n", name, median, operations / median / 1e9);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 8) throw std::invalid_argument("expected BATCH HEADS KV_HEADS QUERIES KEYS SIZE CAUSAL");
  const auto number = [&](int index) { return std::int64_t{std::stoll(argv[index])}; };
  const Dims rows{number(1), number(2), number(4), number(6)};
  const Dims keys{number(1), number(3), number(5), number(6)};
  const bool causal = number(7) != 0;
  const cuda::Inputs inputs{
      random_tensor(rows), random_tensor(keys), random_tensor(keys), {.causal = causal, .offset = keys[2] - rows[2]}};
  const Dims pairs{rows[0], rows[1], rows[2], 2};
  const MutableTensorView statistics(allocate<float>(element_count(pairs)), pairs);
  const Outputs outputs{.output = random_tensor(rows), .statistics = statistics};
  const Upstream upstream{outputs.output, statistics, random_tensor(rows)};
  const Gradients gradients{random_tensor(rows), random_tensor(keys), random_tensor(keys)};
  const std::size_t bytes =
      std::max(cuda::forward_workspace(inputs, outputs), cuda::backward_workspace(inputs, upstream, gradients));
  const cuda::Launch launch{.workspace = {allocate<std::byte>(bytes), bytes}};

  const double operations = 4.0 * element_count(rows) * (causal ? keys[2] - (rows[2] - 1) / 2.0 : keys[2]);
  report("forward", operations, [&] { cuda::forward(inputs, outputs, launch); });
  report("backward", 2.5 * operations, [&] { cuda::backward(inputs, upstream, gradients, launch); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
