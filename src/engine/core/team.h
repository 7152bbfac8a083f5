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

/// The arguments of Team::run, with the body's type erased.
struct Work {
  Index tasks;
  double cost;
  Tasks kind;
  void (*call)(const void* body, Worker&);
  const void* body;
};

class Team;

/// Runs jobs in place of the executor's threads.
struct Scheduler {
  virtual ~Scheduler() = default;
  /// The threads that calls are planned for.
  [[nodiscard]] virtual int threads() const = 0;
  virtual void run(Team& team, const Work& work) = 0;
};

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
    run({tasks, cost, kind, [](const void* erased, Worker& worker) { (*static_cast<const Body*>(erased))(worker); },
         &body});
  }

  /// Calls `body(task)` for every task.
  template <class Body>
  void for_each(Index tasks, double cost, const Body& body) {
    run(tasks, cost, [&](Worker& worker) {
      for (Index task = 0; worker.next(task);) body(task);
    });
  }

  /// Gives this thread's teams a scheduler, or none, and returns the one before.
  static Scheduler* exchange_scheduler(Scheduler* scheduler);

 private:
  friend class Job;

  void run(const Work& work);

  static thread_local Scheduler* scheduler_;
  const Context& context_;
  Executor& executor_;
  int threads_;
  Scratch scratch_;
  std::chrono::steady_clock::time_point next_poll_;
};

/// The process's own pool. Callers that come at once share its threads equally, and a forked child gets a new one.
[[nodiscard]] Executor& thread_pool();

}  // namespace headwise
