#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "headwise/context.h"

namespace headwise::python {

/// Lets threads use an object one at a time, and a callback use it again. A wait stops at Ctrl-C, and a forked child
/// does not wait for a thread that it does not have.
class Turns {
 public:
  Turns();

  /// Call it first, with the GIL. Throws if another thread was changing the object when this process was forked.
  void recover_from_fork();

  class Turn {
   public:
    Turn(Turns& turns, bool changes, const Context& context);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Turns& turns_;
    std::thread::id outer_changer_;
  };

 private:
  std::recursive_timed_mutex mutex_;
  std::atomic<std::thread::id> changer_;
  int forks_;
};

}  // namespace headwise::python
