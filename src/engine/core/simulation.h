// How long calls would take on more threads than the machine has.
#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "engine/core/integer.h"

namespace headwise {

/// What one claim of tasks took, and the earlier ones that it waited for.
struct Claim {
  double seconds;
  std::vector<Index> awaited = {};
};

/// While it exists, this thread's calls are planned for `threads` threads, but run on this one. Each claim of tasks
/// is timed, and given to the simulated thread that is free first. Memory and caches are not simulated.
class Simulation {
 public:
  /// Assumed for starting a job's threads and meeting again at its end.
  static constexpr double barrier_seconds = 5e-6;

  explicit Simulation(int threads);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation();

  /// Null inside a job, whose own calls count as its tasks' time.
  [[nodiscard]] static Simulation* current();

  [[nodiscard]] int threads() const { return threads_; }
  /// Of the jobs so far. What the caller does between them is not counted.
  [[nodiscard]] double seconds() const { return seconds_; }

  void begin_job();
  void note_claim();
  /// Dependent tasks are claimed one by one, so a task's number is its claim's.
  void note_wait(Index task);
  void end_job(int workers);

 private:
  using Clock = std::chrono::steady_clock;

  int threads_;
  Simulation* outer_;
  /// The first is what comes before any claim, which every thread does.
  std::vector<Claim> claims_;
  Clock::time_point claimed_at_;
  double seconds_ = 0;
};

/// When the last of `workers` is done, if each takes the next claim as soon as it is free.
[[nodiscard]] double makespan(std::span<const Claim> claims, int workers);

}  // namespace headwise
