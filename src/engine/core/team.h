#pragma once

#include <chrono>

#include "engine/core/integer.h"
#include "engine/core/scratch.h"
#include "engine/core/worker.h"
#include "headwise/context.h"

namespace headwise {

/// Tasks that are alike are claimed several at a time. Others go one by one: uneven ones should come longest first, and
/// dependent ones may wait for earlier ones.
enum class Tasks : std::uint8_t { alike, uneven, dependent };

/// The threads of one call. It runs the call's jobs one after another, and watches for cancellation.
class Team {
 public:
  explicit Team(const Context& context);

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] int threads() const { return threads_; }

  /// Uninitialised memory that starts on a cache line, and lasts as long as the team. Not for use inside a job.
  [[nodiscard]] std::byte* take(Index bytes) { return scratch_.take(bytes); }

  /// The threads worth using for `cost`, which counts floating-point operations or their equal in time.
  [[nodiscard]] int threads_for(double cost) const;

  /// Calls `body(worker)` once on each thread; together the workers take every task in [0, tasks), in order.
  /// Throws Cancelled, or the first exception of a body.
  template <class Body>
  void run(Index tasks, double cost, const Body& body, Tasks kind = Tasks::alike) {
    run_erased(
        tasks, cost, kind, [](const void* erased, Worker& worker) { (*static_cast<const Body*>(erased))(worker); },
        &body);
  }

  /// Calls `body(task)` for every task.
  template <class Body>
  void for_each(Index tasks, double cost, const Body& body) {
    run(tasks, cost, [&](Worker& worker) {
      for (Index task = 0; worker.next(task);) body(task);
    });
  }

 private:
  friend class Job;
  using ErasedBody = void (*)(const void*, Worker&);

  void run_erased(Index tasks, double cost, Tasks kind, ErasedBody call, const void* body);

  const Context& context_;
  Executor& executor_;
  int threads_;
  Scratch scratch_;
  std::chrono::steady_clock::time_point next_poll_;
};

}  // namespace headwise
