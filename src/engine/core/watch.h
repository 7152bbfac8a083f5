#pragma once

#include <chrono>

#include "engine/core/integer.h"
#include "headwise/context.h"
#include "headwise/error.h"

namespace headwise {

inline constexpr auto poll_interval = std::chrono::milliseconds(100);

/// Lets a context stop long work that stays on the calling thread, as a Team does for its jobs.
class Watch {
 public:
  explicit Watch(const Context& context) : context_(context) {}

  /// After about so many bytes or elements. Throws Cancelled.
  void advance(Index work) {
    work_ += work + 1;
    if (work_ < 100'000) return;
    work_ = 0;
    if (context_.cancel != nullptr && *context_.cancel) throw Cancelled();
    if (!context_.interrupted || std::chrono::steady_clock::now() < next_poll_) return;
    if (context_.interrupted()) throw Cancelled();
    next_poll_ = std::chrono::steady_clock::now() + poll_interval;
  }

 private:
  const Context& context_;
  Index work_ = 0;
  std::chrono::steady_clock::time_point next_poll_ = std::chrono::steady_clock::now() + poll_interval;
};

}  // namespace headwise
