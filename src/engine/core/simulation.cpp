#include "engine/core/simulation.h"

#include <algorithm>
#include <utility>

#include "engine/core/fail.h"
#include "headwise/context.h"

namespace headwise {
namespace {

thread_local Simulation* current_simulation = nullptr;

template <class Duration>
double in_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

Simulation::Simulation(int threads) : threads_(threads), outer_(current_simulation) {
  if (threads < 1 || threads > max_threads) fail("cannot simulate ", threads, " threads; expected 1 to ", max_threads);
  current_simulation = this;
}

Simulation::~Simulation() { current_simulation = outer_; }

Simulation* Simulation::current() { return current_simulation; }

void Simulation::begin_job() {
  current_simulation = nullptr;
  marks_.assign(1, Clock::now());
}

void Simulation::note_claim() { marks_.push_back(Clock::now()); }

void Simulation::end_job(int workers) {
  current_simulation = this;
  note_claim();
  std::vector<double> claims;
  for (std::size_t mark = 2; mark < marks_.size(); ++mark) {
    claims.push_back(in_seconds(marks_[mark] - marks_[mark - 1]));
  }
  // What comes before the first claim, every thread does.
  seconds_ += in_seconds(marks_[1] - marks_[0]) + makespan(claims, workers) + (workers > 1 ? barrier_seconds : 0);
}

double makespan(const std::vector<double>& durations, int workers) {
  std::vector<double> free_at(workers);
  for (const double duration : durations) *std::ranges::min_element(free_at) += duration;
  return std::ranges::max(free_at);
}

}  // namespace headwise
