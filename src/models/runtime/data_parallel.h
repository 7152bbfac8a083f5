// Shares a run of samples out between threads.
//
// Usually a thread takes a whole micro-batch through the whole graph, and meets the others once a batch. Where
// micro-batches are too few for that, they run in turn, and the threads share each operation. The bits are the same
// either way.
#pragma once

#include <atomic>
#include <deque>

#include "models/runtime/micro_batches.h"

namespace headwise::runtime {

class DataParallel {
 public:
  /// There will be up to `tasks` at a time, on micro-batches of that capacity. `other_bytes` is the memory
  /// that the caller needs besides.
  DataParallel(const Workload& workload, Mode mode, Capacity capacity, Index tasks, double other_bytes,
               const Context& context);

  [[nodiscard]] Team& team() { return team_; }

  /// Calls `body(task, pass, team)` for each task.
  template <class Body>
  void run(Index tasks, const Body& body) {
    if (passes_.size() == 1) {
      for (Index task = 0; task < tasks; ++task) body(task, passes_[0], team_);
      return;
    }
    std::atomic<std::size_t> next_pass = 0;
    std::atomic<Index> left = tasks;
    micro_batches_team_.run(tasks, large_cost, [&](Worker& worker) {
      Pass& pass = passes_[next_pass++];
      const Context context{
          .threads = 1, .cancel = team_.context().cancel, .interrupted = [&] { return worker.stopped(); }};
      Team alone(context);
      for (Index task = 0; worker.next(task); --left) body(task, pass, alone);
      worker.watch_until_zero(left);
    });
  }

 private:
  static constexpr double large_cost = 1e18;

  Team team_;
  Context micro_batches_context_;
  Team micro_batches_team_;
  std::deque<Pass> passes_;
};

}  // namespace headwise::runtime
