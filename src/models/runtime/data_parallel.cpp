#include "models/runtime/data_parallel.h"

namespace headwise::runtime {
namespace {

Context with_threads_for_micro_batches(const Workload& workload, Index tasks, const Team& team) {
  const Index threads = team.threads();
  // A small model's operations are too brief to share out, however few its micro-batches are.
  const bool shares_operations = !has_few_weights(workload.state) && 2 * tasks <= threads;
  Context context = team.context();
  context.threads = static_cast<int>(shares_operations ? 1 : clamped(tasks, 1, threads));
  return context;
}

}  // namespace

DataParallel::DataParallel(const Workload& workload, Mode mode, Capacity capacity, Index tasks, double other_bytes,
                           const Context& context)
    : team_(context),
      micro_batches_context_(with_threads_for_micro_batches(workload, tasks, team_)),
      micro_batches_team_(micro_batches_context_) {
  const double bytes = passes_.emplace_back(workload, mode, capacity).bytes();
  check_memory(other_bytes + bytes * micro_batches_context_.threads, mode == Mode::differentiate
                                                                         ? "training this network on this data"
                                                                         : "running this network on this data");
  while (std::ssize(passes_) < micro_batches_context_.threads) passes_.emplace_back(workload, mode, capacity);
}

}  // namespace headwise::runtime
