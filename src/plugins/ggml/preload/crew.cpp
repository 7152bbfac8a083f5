#include "crew.h"

#include <array>
#include <thread>

namespace headwise::ggml {
namespace {

constexpr std::int64_t no_job = 0, computed = -1, not_computed = -2;

/// More operations at once than this take turns.
constinit std::array<Crew, 256> crews;

/// The crew to try at the `step`th attempt.
Crew& crew_for(const void* operation, std::size_t step) {
  const std::uint64_t hash = reinterpret_cast<std::uintptr_t>(operation) * 0x9e3779b97f4a7c15U;
  return crews.at(((hash >> 56U) + step) % crews.size());
}

/// Spins for some microseconds, and then gives way, since there may be more threads than cores.
template <class Condition>
void spin_until(const Condition& holds) {
  for (unsigned spins = 0; !holds(); ++spins) {
    if (spins > 200) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

}  // namespace

Crew& Crew::lead(const void* operation, int threads) {
  std::size_t step = 0;
  spin_until([&] { return !crew_for(operation, step++).is_taken_.exchange(true, std::memory_order_acquire); });
  Crew& crew = crew_for(operation, step - 1);
  crew.threads_ = threads;
  crew.members_.store(threads, std::memory_order_relaxed);
  crew.state_.store(no_job, std::memory_order_relaxed);
  crew.operation_.store(operation, std::memory_order_release);
  return crew;
}

bool Crew::follow(const void* operation, int index) {
  // The leader nearly always gets the first crew that it tries, so the search goes further only by degrees.
  Crew* crew = nullptr;
  std::size_t attempts = 0;
  spin_until([&] {
    const std::size_t reach = ++attempts % 64 == 0 ? crews.size() : 2;
    for (std::size_t step = 0; step < reach; ++step) {
      crew = &crew_for(operation, step);
      if (crew->operation_.load(std::memory_order_acquire) == operation) return true;
    }
    return false;
  });
  for (std::int64_t last = no_job;;) {
    std::int64_t state = no_job;
    spin_until([&] { return (state = crew->state_) != no_job && state != last; });
    if (state < no_job) {
      crew->leave();
      return state == computed;
    }
    last = state;
    // The leader closes a job and then waits for those inside, so one that is still open now stays valid.
    ++crew->working_;
    if (crew->state_ == state && index < crew->workers_) crew->work_(crew->argument_);
    --crew->working_;
  }
}

headwise_context Crew::context() {
  const auto lend = [](void* crew, std::int32_t workers, headwise_work work, void* argument) {
    static_cast<Crew*>(crew)->run(workers, work, argument);
  };
  return {sizeof(headwise_context), threads_, lend, nullptr, this};
}

/// A follower that is late, as when it has no core, misses the job and delays nobody.
void Crew::run(std::int32_t workers, headwise_work work, void* argument) {
  workers_ = workers;
  work_ = work;
  argument_ = argument;
  state_ = ++jobs_;
  work(argument);
  state_ = no_job;
  spin_until([&] { return working_ == 0; });
}

void Crew::dismiss(bool is_computed) {
  state_ = is_computed ? computed : not_computed;
  leave();
}

/// ggml's barrier after the operation keeps any thread from beginning it again before the last has left.
void Crew::leave() {
  if (members_.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
  operation_.store(nullptr, std::memory_order_relaxed);
  is_taken_.store(false, std::memory_order_release);
}

}  // namespace headwise::ggml
