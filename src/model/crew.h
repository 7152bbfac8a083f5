// Shares a run of samples out between threads.
//
// The samples are cut into parts, small enough for their activations to stay in a core's cache. Usually a thread
// takes a whole part through the whole graph, and meets the others once a batch. Where parts are too few for that,
// they run in turn, and the threads share each operation. The bits are the same either way.
#pragma once

#include <atomic>
#include <deque>

#include "model/pass.h"

namespace headwise::model {

/// How many parts `count` samples are cut into. It depends on shapes alone.
[[nodiscard]] Index part_count(const Setting& setting, Index count);

[[nodiscard]] inline Range part_range(Index part, Index parts, Index count) {
  return {part * count / parts, (part + 1) * count / parts};
}

class Crew {
 public:
  /// There will be up to `tasks` at a time, on parts of up to `capacity` samples. `other_bytes` is the memory that
  /// the caller needs besides.
  Crew(const Setting& setting, Purpose purpose, Index capacity, Index tasks, double other_bytes,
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
    parts_team_.run(tasks, large_cost, [&](Worker& worker) {
      Pass& pass = passes_[next_pass++];
      const Context context{.threads = 1, .cancel = team_.context().cancel};
      Team alone(context);
      for (Index task = 0; worker.next(task);) body(task, pass, alone);
    });
  }

 private:
  static constexpr double large_cost = 1e18;

  Team team_;
  Context parts_context_;
  Team parts_team_;
  std::deque<Pass> passes_;
};

}  // namespace headwise::model
