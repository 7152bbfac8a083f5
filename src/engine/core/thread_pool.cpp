#include "engine/core/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "engine/core/fail.h"
#include "engine/platform/platform.h"

namespace headwise {
namespace {

std::atomic<int>& configured_threads() {
  static std::atomic<int> threads = std::clamp(platform::usable_processors(), 1, max_threads);
  return threads;
}

/// Waking a sleeping thread takes tens of microseconds, as long as a small call, so waits begin with a spin.
template <class Condition>
bool spin_until(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  do {
    for (int attempt = 0; attempt < 64; ++attempt) {
      if (done()) return true;
#if defined(__SSE2__)
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

/// A job inside a job gets no more threads.
thread_local bool is_in_job = false;

/// Workers for one caller at a time. The caller opens slots in a job, works at it too, and closes the slots that
/// nobody took. So it never waits for a worker that is still waking up.
class WorkerGroup {
 public:
  using Work = Executor::Work;

  /// Reserves this group or a later one, until its `run` ends. Null if there is no memory for another.
  WorkerGroup* reserve() {
    WorkerGroup* group = this;
    while (group != nullptr && group->busy_.exchange(true)) {
      const std::scoped_lock lock(group->mutex_);
      if (!group->next_) group->next_.reset(new (std::nothrow) WorkerGroup);
      group = group->next_.get();
    }
    return group;
  }

  void run(int workers, Work work, void* argument) {
    const int slots = spawn_workers(workers - 1);
    work_ = work;
    argument_ = argument;
    unfinished_ = slots;
    slots_ = slots;
    wake(job_offered_, sleeping_workers_);
    work(argument);
    unfinished_ -= slots_.exchange(0);
    wait(job_done_, sleeping_callers_, [this] { return unfinished_ == 0; });
    busy_ = false;
  }

 private:
  /// Starts workers up to `wanted`, and returns how many of those there are.
  int spawn_workers(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) platform::start_worker([this] { worker_loop(); });
    } catch (const std::exception&) {
      wanted = workers_;  // The system has no more threads to give; fewer give the same result.
    }
    return wanted;
  }

  [[noreturn]] void worker_loop() {
    is_in_job = true;
    while (true) {
      wait(job_offered_, sleeping_workers_, [this] { return claim_slot(); });
      work_(argument_);
      if (--unfinished_ == 0) wake(job_done_, sleeping_callers_);
    }
  }

  bool claim_slot() {
    int slots = slots_;
    while (slots > 0 && !slots_.compare_exchange_weak(slots, slots - 1)) {
    }
    return slots > 0;
  }

  template <class Condition>
  void wait(std::condition_variable& event, std::atomic<int>& sleepers, const Condition& done) {
    if (spin_until(done)) return;
    std::unique_lock lock(mutex_);
    ++sleepers;
    event.wait(lock, done);
    --sleepers;
  }

  void wake(std::condition_variable& event, const std::atomic<int>& sleepers) {
    if (sleepers == 0) return;
    {
      const std::scoped_lock until_they_are_waiting(mutex_);
    }
    event.notify_all();
  }

  std::atomic<bool> busy_ = false;
  int workers_ = 0;
  Work work_ = nullptr;
  void* argument_ = nullptr;
  std::atomic<int> slots_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::mutex mutex_;
  std::condition_variable job_offered_, job_done_;
  std::atomic<int> sleeping_workers_ = 0, sleeping_callers_ = 0;
  std::unique_ptr<WorkerGroup> next_;
};

/// A job keeps the threads that it started with. So a second caller's share is extra until the first one's job ends,
/// and for that long the system divides the processors.
class ThreadPool final : public Executor {
 public:
  [[nodiscard]] int threads() const override { return configured_threads(); }

  void run(int workers, Work work, void* argument) override {
    if (is_in_job) {
      work(argument);
      return;
    }
    is_in_job = true;
    const int callers = ++callers_;
    const int share = std::min(workers, (std::max(workers, threads()) + callers - 1) / callers);
    if (WorkerGroup* group = share > 1 ? groups_.reserve() : nullptr) {
      group->run(share, work, argument);
    } else {
      work(argument);
    }
    --callers_;
    is_in_job = false;
  }

 private:
  std::atomic<int> callers_ = 0;
  WorkerGroup groups_;
};

// Never destroyed: its workers outlive main, and in a forked child they are gone and its mutex may be held.
std::atomic<ThreadPool*> current_pool = nullptr;

}  // namespace

Executor& thread_pool() {
  [[maybe_unused]] static const bool is_registered = platform::after_fork_in_child([] { current_pool = nullptr; });
  ThreadPool* pool = current_pool;
  if (pool == nullptr) {
    auto fresh = std::make_unique<ThreadPool>();
    if (current_pool.compare_exchange_strong(pool, fresh.get())) pool = fresh.release();
  }
  return *pool;
}

void set_num_threads(int threads) {
  if (threads < 1 || threads > max_threads) {
    fail("the number of threads is ", threads, "; expected 1 to ", max_threads);
  }
  configured_threads() = threads;
}

int num_threads() { return configured_threads(); }

}  // namespace headwise
