#include "engine/core/simulation.h"

#include <algorithm>
#include <chrono>

#include "engine/core/fail.h"
#include "engine/core/job.h"

namespace headwise {
namespace {

/// Runs all its claims on the calling thread, and times each.
class SimulatedJob final : public Job {
 public:
  using Job::Job;

  /// The first claim is what comes before any task, which every thread does.
  [[nodiscard]] double seconds() const {
    return claims_[0].seconds + makespan(std::span(claims_).subspan(1), workers()) +
           (workers() > 1 ? Simulation::barrier_seconds : 0);
  }

  Range claim() override {
    end_claim();
    return Job::claim();
  }

  /// A claim that was made early would be timed with the one before it.
  [[nodiscard]] bool has_plenty() const override { return false; }

  /// Dependent tasks are claimed one by one, so a task's number is its claim's.
  bool wait_for(Index task, bool is_caller) override {
    claims_.back().awaited.push_back(task);
    return Job::wait_for(task, is_caller);
  }

 protected:
  /// Calls that the tasks make run as usual, and count as those tasks' time.
  void start_workers() override {
    Scheduler* simulation = Team::exchange_scheduler(nullptr);
    work();
    end_claim();
    Team::exchange_scheduler(simulation);
  }

 private:
  void end_claim() {
    claims_.back().seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - claimed_at_).count();
    claims_.emplace_back();
    claimed_at_ = std::chrono::steady_clock::now();
  }

  std::vector<Claim> claims_ = std::vector<Claim>(1);
  std::chrono::steady_clock::time_point claimed_at_ = std::chrono::steady_clock::now();
};

}  // namespace

Simulation::Simulation(int threads) : threads_(threads) {
  if (threads < 1 || threads > max_threads) fail("cannot simulate ", threads, " threads; expected 1 to ", max_threads);
  outer_ = Team::exchange_scheduler(this);
}

Simulation::~Simulation() { Team::exchange_scheduler(outer_); }

void Simulation::run(Team& team, const Work& work) {
  SimulatedJob job(team, work);
  job.run();
  seconds_ += job.seconds();
}

double makespan(std::span<const Claim> claims, int workers) {
  std::vector<double> free_at(workers);
  std::vector<double> ends;
  for (const Claim& claim : claims) {
    double& time = *std::ranges::min_element(free_at);
    for (const Index earlier : claim.awaited) time = std::max(time, ends[earlier]);
    ends.push_back(time += claim.seconds);
  }
  return std::ranges::max(free_at);
}

}  // namespace headwise
