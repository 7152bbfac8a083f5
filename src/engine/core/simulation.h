// How long calls would take on more threads than the machine has.
#pragma once

#include <chrono>
#include <vector>

namespace headwise {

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
  void end_job(int workers);

 private:
  using Clock = std::chrono::steady_clock;

  int threads_;
  Simulation* outer_;
  std::vector<Clock::time_point> marks_;
  double seconds_ = 0;
};

/// When the last of `workers` is done, if each takes the next of `durations` as soon as it is free.
[[nodiscard]] double makespan(const std::vector<double>& durations, int workers);

}  // namespace headwise
