// Attention on tensors in a GPU's memory. Link headwise::cuda, and see docs/cuda.md.
// A call only queues work on a stream: it never waits and never allocates, so a CUDA graph can capture it.
#pragma once

#include <cstddef>

#include "headwise/attention.h"

namespace headwise::cuda {

/// Every tensor here, and `rows`, is in device memory.
struct Inputs {
  TensorView q, k;
  /// Without it the result is the weights of `rows`, as from attention_weights.
  std::optional<TensorView> v = {};
  Options options = {};
  Rows rows = {};
};

struct Launch {
  /// A cudaStream_t.
  void* stream = nullptr;
  /// Device memory on a 16-byte boundary, which is in use until the work has run.
  std::span<std::byte> workspace = {};
  /// Made current for the call. Absent takes the current one.
  std::optional<int> device = {};
  /// Replaces the value of Options::seed with one that is read on the device, so that each replay of a graph can
  /// have its own.
  const std::int64_t* seed = nullptr;
  /// Only the gradient of a broadcast bias varies between runs without this, and only it is slower with it.
  bool deterministic = false;
};

/// The bytes of workspace that the same arguments need.
[[nodiscard]] std::size_t forward_workspace(const Inputs& inputs, const Outputs& outputs, const Launch& launch = {});
[[nodiscard]] std::size_t backward_workspace(const Inputs& inputs, const Upstream& upstream, const Gradients& gradients,
                                             const Launch& launch = {});

void forward(const Inputs& inputs, const Outputs& outputs, const Launch& launch);
void backward(const Inputs& inputs, const Upstream& upstream, const Gradients& gradients, const Launch& launch);

}  // namespace headwise::cuda
