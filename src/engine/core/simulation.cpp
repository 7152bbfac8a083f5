#include "engine/core/simulation.h"

#include <algorithm>

#include "engine/core/fail.h"
#include "headwise/context.h"

namespace headwise {
namespace {

thread_local Simulation* current_simulation = nullptr;

}  // namespace

Simulation::Simulation(int threads) : threads_(threads), outer_(current_simulation) {
  if (threads < 1 || threads > max_threads) fail("cannot simulate ", threads, " threads; expected 1 to ", max_threads);
  current_simulation = this;
}

Simulation::~Simulation() { current_simulation = outer_; }

Simulation* Simulation::current() { return current_simulation; }

void Simulation::begin_job() {
  current_simulation = nullptr;
  claims_.assign(1, {});
  claimed_at_ = Clock::now();
}

void Simulation::note_claim() {
  claims_.back().seconds = std::chrono::duration<double>(Clock::now() - claimed_at_).count();
  claims_.emplace_back();
  claimed_at_ = Clock::now();
}

void Simulation::note_wait(Index task) { claims_.back().awaited.push_back(task); }

void Simulation::end_job(int workers) {
  current_simulation = this;
  note_claim();
  seconds_ +=
      claims_[0].seconds + makespan(std::span(claims_).subspan(1), workers) + (workers > 1 ? barrier_seconds : 0);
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
