// One parallel loop: the queue of its tasks, and what stops it early.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/float_mode.h"
#include "engine/core/team.h"

namespace headwise {

class Job {
 public:
  Job(Team& team, const Work& work);
  virtual ~Job() = default;

  /// Returns when every task has ended. Throws Cancelled, or the first exception of a body.
  void run();

  /// The next run of tasks. Claims shrink as the queue empties, so the workers finish together.
  virtual Range claim();
  /// Whether a worker that is still busy can claim more without leaving another idle.
  [[nodiscard]] virtual bool has_plenty() const;
  void note_end(Index task);
  // The three below take whether they run on the thread that called `run`, which alone may look for Ctrl-C.
  virtual bool wait_for(Index task, bool is_caller);
  /// False if the job was stopped first.
  template <class Condition>
  bool wait_until(const Condition& holds, bool is_caller);
  bool stopped(bool is_caller);

 protected:
  /// Has `workers()` threads call `work`, and waits for them.
  virtual void start_workers();
  /// One thread's part, which ends when no task is left.
  void work() noexcept;
  [[nodiscard]] int workers() const { return workers_; }

 private:
  bool poll();
  void stop(std::exception_ptr error);

  alignas(cache_line) std::atomic<Index> next_ = 0;
  Team& team_;
  Work work_;
  int workers_;
  Index max_claim_;
  bool is_brief_;
  /// For each dependent task.
  std::vector<std::atomic<bool>> ended_;
  std::thread::id caller_ = std::this_thread::get_id();
  FloatMode::Bits callers_mode_ = FloatMode::current();
  std::atomic<bool> stopped_ = false;
  std::exception_ptr error_;
};

}  // namespace headwise
