// All that the CUDA library exports. It is a shared library of its own, so that one build of the rest serves with it
// and without it.
#pragma once

#include "engine/core/problem.h"
#include "headwise/cuda.h"

namespace headwise::cuda {

enum class Mode : std::uint8_t { measure, run };

/// Raise the first number when a structure that crosses changes its meaning.
inline constexpr std::size_t interface_version = 1'000'000 + sizeof(Problem) + sizeof(Gradients) + sizeof(Launch);

struct Library {
  std::size_t version;
  /// The emulation runs on the host, and takes the host's memory.
  bool is_emulated;
  /// Whether the device can run the kernels that were compiled: null if so, and otherwise why not.
  const char* (*unsupported_reason)(int device);
  /// Both return the bytes of workspace that they need.
  std::size_t (*forward)(const Problem&, const ForwardResults&, const Launch&, Mode);
  std::size_t (*backward)(const Problem&, const BackwardInputs&, const Gradients&, const Launch&, Mode);
};

}  // namespace headwise::cuda

extern "C" [[gnu::visibility("default")]] const headwise::cuda::Library* headwise_cuda_library();
