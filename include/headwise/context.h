#pragma once

#include <atomic>
#include <functional>

namespace headwise {

/// Lends an application's own threads to Headwise.
class Executor {
 public:
  using Work = void (*)(void* argument) noexcept;

  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  [[nodiscard]] virtual int threads() const = 0;

  /// Calls `work(argument)` between 1 and `workers` times, at once if it can, and returns when every call
  /// has. The calls share one queue of tasks and none waits for another to start.
  virtual void run(int workers, Work work, void* argument) = 0;
};

/// How a call runs. None of it changes the bits of a result.
struct Context {
  /// Null takes Headwise's own pool.
  Executor* executor = nullptr;
  /// At most this many threads. 0 takes the executor's count, or num_threads().
  int threads = 0;
  /// Setting this flag, from any thread, makes the call throw Cancelled.
  const std::atomic<bool>* cancel = nullptr;
  /// Asked about ten times a second, on the calling thread. True makes the call throw Cancelled.
  std::function<bool()> interrupted = {};
};

inline constexpr int max_threads = 1024;

/// Sets the size of Headwise's own pool, from 1 to max_threads.
void set_num_threads(int threads);

/// The size of Headwise's own pool: at first, the processors that this process may run on, within its CPU quota.
[[nodiscard]] int num_threads();

}  // namespace headwise
