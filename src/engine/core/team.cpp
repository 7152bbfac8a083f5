#include "engine/core/team.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/fail.h"
#include "engine/core/float_mode.h"
#include "engine/core/simulation.h"
#include "engine/core/thread_pool.h"
#include "engine/core/watch.h"

namespace headwise {
namespace {

using Clock = std::chrono::steady_clock;

// About 3 µs of work: less than that does not pay for another thread.
constexpr double least_cost_of_a_thread = 2.5e5;
// About a millisecond. Consecutive tasks are claimed together up to this, so a worker knows what to prefetch.
constexpr double most_cost_of_a_claim = 1e8;
// About 0.1 ms. Such a job is cut in equal shares, so that call after call a thread finds its share in its cache.
constexpr double most_cost_of_a_brief_job = 1e7;

}  // namespace

class Job {
 public:
  Job(Team& team, Index tasks, double cost, Tasks kind, Team::ErasedBody call, const void* body)
      : team_(team),
        tasks_(tasks),
        workers_(static_cast<int>(smaller(team.threads_for(cost), tasks))),
        largest_claim_(static_cast<Index>(std::clamp(most_cost_of_a_claim * static_cast<double>(tasks) / (cost + 1),
                                                     1.0, kind == Tasks::alike ? 1e6 : 1.0))),
        is_brief_(kind == Tasks::alike && cost < most_cost_of_a_brief_job),
        ended_(kind == Tasks::dependent ? tasks : 0),
        call_(call),
        body_(body) {}

  void run() {
    if (simulation_ != nullptr) {
      simulation_->begin_job();
      work();
      simulation_->end_job(workers_);
    } else if (workers_ == 1) {
      work();
    } else {
      team_.executor_.run(workers_, [](void* job) noexcept { static_cast<Job*>(job)->work(); }, this);
    }
    if (error_) std::rethrow_exception(error_);
  }

  /// Claims shrink as the queue empties, so the workers finish together.
  Range claim() {
    if (simulation_ != nullptr) simulation_->note_claim();
    const Index left = tasks_ - next_.load(std::memory_order_relaxed);
    if (left <= 0) return {};
    const Index count =
        is_brief_ ? ceil_div(tasks_, workers_) : clamped(left / (2 * Index{workers_}), 1, largest_claim_);
    const Index first = next_.fetch_add(count, std::memory_order_relaxed);
    return {first, smaller(first + count, tasks_)};
  }

  void note_end(Index task) {
    if (!ended_.empty()) ended_[task].store(true, std::memory_order_release);
  }

  bool wait_for(Index task, bool is_caller) {
    if (simulation_ != nullptr) simulation_->note_wait(task);
    return wait_until([&] { return ended_[task].load(std::memory_order_acquire); }, is_caller);
  }

  template <class Condition>
  bool wait_until(const Condition& holds, bool is_caller) {
    const auto patience = Clock::now() + std::chrono::milliseconds(2);
    while (!holds()) {
      if (stopped(is_caller)) return false;
      Clock::now() < patience ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return true;
  }

  /// Whether a worker that is still busy can claim more without leaving another idle.
  [[nodiscard]] bool has_plenty() const {
    if (is_brief_ || !ended_.empty() || simulation_ != nullptr) return false;
    return tasks_ - next_.load(std::memory_order_relaxed) > 2 * Index{workers_ - 1};
  }

  bool stopped(bool is_caller) {
    const Context& context = team_.context_;
    if ((context.cancel != nullptr && *context.cancel) || (is_caller && context.interrupted && poll())) {
      stop(std::make_exception_ptr(Cancelled()));
    }
    return stopped_.load(std::memory_order_relaxed);
  }

 private:
  void work() noexcept {
    try {
      Scratch scratch;
      const FloatMode mode(FloatMode::kernel);
      Worker worker(*this, scratch, std::this_thread::get_id() == caller_);
      call_(body_, worker);
    } catch (...) {
      stop(std::current_exception());
    }
  }

  bool poll() {
    if (stopped_.load(std::memory_order_relaxed) || Clock::now() < team_.next_poll_) return false;
    const FloatMode mode(callers_mode_);
    const bool interrupted = team_.context_.interrupted();
    team_.next_poll_ = Clock::now() + poll_interval;
    return interrupted;
  }

  void stop(std::exception_ptr error) {
    if (!stopped_.exchange(true)) error_ = std::move(error);
  }

  alignas(cache_line) std::atomic<Index> next_ = 0;
  Team& team_;
  Index tasks_;
  int workers_;
  Index largest_claim_;
  bool is_brief_;
  /// For each dependent task.
  std::vector<std::atomic<bool>> ended_;
  Team::ErasedBody call_;
  const void* body_;
  Simulation* simulation_ = Simulation::current();
  std::thread::id caller_ = std::this_thread::get_id();
  FloatMode::Bits callers_mode_ = FloatMode::current();
  std::atomic<bool> stopped_ = false;
  std::exception_ptr error_;
};

void Worker::run_part_erased(Range tasks, void (*call)(const void*, Worker&), const void* body) {
  Scratch scratch;
  Worker part(job_, scratch, is_caller_);
  part.is_part_ = true;
  part.claimed_ = tasks;
  call(body, part);
}

bool Worker::claim() {
  const Index last = std::exchange(claimed_, {}).end - 1;
  // A task that gave up must not pass for one that ended.
  if (is_part_ || stopped()) return false;
  if (last >= 0) job_.note_end(last);
  claimed_ = job_.claim();
  return !claimed_.empty();
}

bool Worker::wait_for(Index task) { return job_.wait_for(task, is_caller_); }

void Worker::watch_until_zero(const std::atomic<Index>& left) {
  if (is_caller_) job_.wait_until([&] { return left == 0; }, true);
}

bool Worker::claim_early() { return job_.has_plenty() && claim(); }

bool Worker::stopped() { return job_.stopped(is_caller_); }

void* Worker::take_bytes(Index bytes) { return scratch_.take(bytes); }

Team::Team(const Context& context)
    : context_(context),
      executor_(context.executor != nullptr ? *context.executor : thread_pool()),
      threads_(context.threads > 0 ? context.threads : std::clamp(executor_.threads(), 1, max_threads)),
      next_poll_(Clock::now() + poll_interval) {
  if (context.threads < 0 || context.threads > max_threads) {
    fail("the context's threads is ", context.threads, "; expected 0 to ", max_threads);
  }
  if (const Simulation* simulation = Simulation::current()) threads_ = simulation->threads();
}

int Team::threads_for(double cost) const {
  return static_cast<int>(std::clamp(cost / least_cost_of_a_thread, 1.0, static_cast<double>(threads_)));
}

void Team::run_erased(Index tasks, double cost, Tasks kind, ErasedBody call, const void* body) {
  if (tasks > 0) Job(*this, tasks, cost, kind, call, body).run();
}

}  // namespace headwise
