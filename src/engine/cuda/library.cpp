#include "engine/cuda/library.h"

#include "engine/core/fail.h"
#include "engine/cuda/job.h"
#include "engine/cuda/runtime.h"

namespace headwise::cuda {
namespace {

/// A dry run comes first, so that nothing is queued unless all of it can be.
template <class Plan>
std::size_t perform(const Problem& problem, const Launch& launch, Mode mode, const Plan& plan) {
  if (problem.q.dtype == DType::float64) {
    fail<InvalidType>("q has type float64; expected float32, bfloat16 or float16 on a GPU");
  }
  const DeviceScope scope(launch.device);
  Job dry_run(launch, Mode::measure);
  plan(dry_run);
  if (mode == Mode::measure) return dry_run.bytes();
  if (launch.workspace.size() < dry_run.bytes() || !is_aligned(launch.workspace.data(), 16)) {
    fail("the workspace has ", launch.workspace.size(), " bytes; expected ", dry_run.bytes(), " on a 16-byte boundary");
  }
  Job job(launch, Mode::run);
  plan(job);
  return job.bytes();
}

constexpr Library library{
    .version = interface_version,
    .is_emulated = HEADWISE_CUDA_EMULATED != 0,
    .unsupported_reason = unsupported_reason,
    .forward =
        [](const Problem& problem, const ForwardResults& results, const Launch& launch, Mode mode) {
          return perform(problem, launch, mode, [&](Job& job) { queue_forward(problem, results, job); });
        },
    .backward =
        [](const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients, const Launch& launch,
           Mode mode) {
          return perform(problem, launch, mode, [&](Job& job) { queue_backward(problem, inputs, gradients, job); });
        },
};

}  // namespace
}  // namespace headwise::cuda

const headwise::cuda::Library* headwise_cuda_library() { return &headwise::cuda::library; }
