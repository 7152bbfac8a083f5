#include "crew.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <climits>
#include <thread>

namespace headwise::ggml {
namespace {

constexpr std::int64_t no_job = 0, computed = -1, not_computed = -2;

/// More operations at once than this take turns.
constinit std::array<Crew, 64> crews;

/// The crew to try at the `step`th attempt.
Crew& crew_for(const void* operation, std::size_t step) {
  const std::uint64_t hash = reinterpret_cast<std::uintptr_t>(operation) * 0x9e3779b97f4a7c15U;
  return crews.at(((hash >> 56U) + step) % crews.size());
}

}  // namespace

// A short wait spins, and a long one sleeps. It never yields, as `std::atomic::wait` would: on a busy machine that
// gives a whole time slice away.
template <class Condition>
void Crew::wait_until(const Condition& holds) {
  using Clock = std::chrono::steady_clock;
  const auto patience = Clock::now() + std::chrono::microseconds(200);
  while (!holds()) {
    if (Clock::now() < patience) continue;
    ++sleepers_;
    const std::uint32_t seen = notices_;
    if (!holds()) syscall(SYS_futex, &notices_, FUTEX_WAIT_PRIVATE, seen, nullptr);
    --sleepers_;
  }
}

void Crew::notify() {
  if (sleepers_ == 0) return;
  ++notices_;
  syscall(SYS_futex, &notices_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

Crew& Crew::lead(const void* operation, int threads) {
  std::size_t step = 0;
  while (crew_for(operation, step).is_taken_.exchange(true, std::memory_order_acquire)) {
    if (++step % crews.size() == 0) std::this_thread::yield();
  }
  Crew& crew = crew_for(operation, step);
  crew.threads_ = threads;
  crew.members_.store(threads, std::memory_order_relaxed);
  crew.state_.store(no_job, std::memory_order_relaxed);
  crew.operation_ = operation;
  crew_for(operation, 0).notify();
  return crew;
}

bool Crew::follow(const void* operation, int index) {
  Crew* crew = nullptr;
  crew_for(operation, 0).wait_until([&] {
    for (std::size_t step = 0; step < crews.size(); ++step) {
      crew = &crew_for(operation, step);
      if (crew->operation_ == operation) return true;
    }
    return false;
  });
  for (std::int64_t last = no_job;;) {
    std::int64_t state = no_job;
    crew->wait_until([&] { return (state = crew->state_) != no_job && state != last; });
    if (state < no_job) {
      crew->leave();
      return state == computed;
    }
    last = state;
    // The leader closes a job and then waits for those inside, so one that is still open now stays valid.
    ++crew->working_;
    if (crew->state_ == state && index < crew->workers_) crew->work_(crew->argument_);
    if (--crew->working_ == 0) crew->notify();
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
  notify();
  work(argument);
  state_ = no_job;
  wait_until([&] { return working_ == 0; });
}

void Crew::dismiss(bool is_computed) {
  state_ = is_computed ? computed : not_computed;
  notify();
  leave();
}

/// ggml's barrier after the operation keeps any thread from beginning it again before the last has left.
void Crew::leave() {
  if (members_.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
  operation_.store(nullptr, std::memory_order_relaxed);
  is_taken_.store(false, std::memory_order_release);
}

}  // namespace headwise::ggml
