// How long calls would take on more threads than the machine has.
#pragma once

#include <span>
#include <vector>

#include "engine/core/team.h"

namespace headwise {

/// What one claim of tasks took, and the earlier ones that it waited for.
struct Claim {
  double seconds;
  std::vector<Index> awaited = {};
};

/// While it exists, this thread's calls are planned for `threads` threads, but run on this one. Each claim of tasks
/// is timed, and given to the simulated thread that is free first. Memory and caches are not simulated.
class Simulation final : public Scheduler {
 public:
  /// Assumed for starting a job's threads and meeting again at its end.
  static constexpr double barrier_seconds = 5e-6;

  explicit Simulation(int threads);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation() override;

  [[nodiscard]] int threads() const override { return threads_; }
  void run(Team& team, const Work& work) override;
  /// Of the jobs so far. What the caller does between them is not counted.
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  int threads_;
  Scheduler* outer_ = nullptr;
  /// Teams add to it through their own pointer, while its owner may hold it as a constant.
  mutable double seconds_ = 0;
};

/// When the last of `workers` is done, if each takes the next claim as soon as it is free.
[[nodiscard]] double makespan(std::span<const Claim> claims, int workers);

}  // namespace headwise
