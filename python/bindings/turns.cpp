#include "turns.h"

#include <memory>
#include <stdexcept>

#include "engine/core/watch.h"
#include "engine/platform/platform.h"

namespace headwise::python {
namespace {

int fork_count = 0;
std::thread::id forking_thread;

}  // namespace

Turns::Turns() : forks_(fork_count) {
  [[maybe_unused]] static const bool is_registered = platform::after_fork_in_child([] {
    ++fork_count;
    forking_thread = std::this_thread::get_id();
  });
}

void Turns::recover_from_fork() {
  if (forks_ == fork_count) return;
  // A thread that forks from a callback is between two steps.
  if (changer_ != std::thread::id() && changer_ != forking_thread) {
    throw std::runtime_error(
        "this process was forked while another thread was changing the model, so its weights may be half written; "
        "load it again here");
  }
  std::construct_at(&mutex_);
  changer_ = std::thread::id();
  forks_ = fork_count;
}

Turns::Turn::Turn(Turns& turns, bool changes, const Context& context) : turns_(turns) {
  while (!turns.mutex_.try_lock_for(poll_interval)) {
    if (context.interrupted && context.interrupted()) throw Cancelled();
  }
  outer_changer_ = turns.changer_;
  if (changes) turns.changer_ = std::this_thread::get_id();
}

Turns::Turn::~Turn() {
  turns_.changer_ = outer_changer_;
  turns_.mutex_.unlock();
}

}  // namespace headwise::python
