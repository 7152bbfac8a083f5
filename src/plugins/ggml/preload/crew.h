// Lends ggml's threads to the engine for one operation. Each of them calls the operation with its own index. The first
// leads: it calls the engine, and hands each job to the others, who wait until it has ended.
//
// They meet by the operation's address, which no other graph is computing. So several contexts may run at once, and
// nothing here depends on ggml's pool, barriers or scratch memory.
#pragma once

#include <atomic>
#include <cstdint>

#include "headwise/c_api.h"

namespace headwise::ggml {

class alignas(128) Crew {
 public:
  /// For the first of `threads` threads, which must call `dismiss` afterwards.
  [[nodiscard]] static Crew& lead(const void* operation, int threads);
  /// For each of the others. It returns what the first gives to `dismiss`.
  [[nodiscard]] static bool follow(const void* operation, int index);

  [[nodiscard]] headwise_context context();
  void dismiss(bool is_computed);

 private:
  void run(std::int32_t workers, headwise_work work, void* argument);
  void leave();
  /// Whoever makes `holds()` true calls `notify` afterwards.
  template <class Condition>
  void wait_until(const Condition& holds);
  void notify();

  /// Null while this crew is free.
  std::atomic<const void*> operation_ = nullptr;
  std::atomic<bool> is_taken_ = false;
  std::atomic<int> members_ = 0;
  int threads_ = 0;
  /// The number of the open job, or `no_job`, or how the operation ended.
  std::atomic<std::int64_t> state_ = 0;
  /// The followers inside a job, or about to look at it.
  std::atomic<int> working_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::atomic<std::uint32_t> notices_ = 0;
  std::int64_t jobs_ = 0;
  std::int32_t workers_ = 0;
  headwise_work work_ = nullptr;
  void* argument_ = nullptr;
};

}  // namespace headwise::ggml
