#include "engine/core/team.h"

#include <algorithm>
#include <utility>

#include "engine/core/fail.h"
#include "engine/core/job.h"
#include "engine/core/watch.h"

namespace headwise {

Team::Team(const Context& context)
    : context_(context),
      executor_(context.executor != nullptr ? *context.executor : thread_pool()),
      threads_(context.threads > 0 ? context.threads : std::clamp(executor_.threads(), 1, max_threads)),
      next_poll_(std::chrono::steady_clock::now() + poll_interval) {
  if (context.threads < 0 || context.threads > max_threads) {
    fail("the context's threads is ", context.threads, "; expected 0 to ", max_threads);
  }
  if (scheduler_ != nullptr) threads_ = scheduler_->threads();
}

int Team::threads_for(double cost) const {
  // About 3 µs of work: less than that does not pay for another thread.
  constexpr double min_cost_of_a_thread = 2.5e5;
  return static_cast<int>(std::clamp(cost / min_cost_of_a_thread, 1.0, static_cast<double>(threads_)));
}

void Team::run(const Work& work) {
  if (work.tasks > 0) scheduler_ != nullptr ? scheduler_->run(*this, work) : Job(*this, work).run();
}

thread_local Scheduler* Team::scheduler_ = nullptr;

Scheduler* Team::exchange_scheduler(Scheduler* scheduler) { return std::exchange(scheduler_, scheduler); }

}  // namespace headwise
