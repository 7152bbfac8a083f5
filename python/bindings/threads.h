#pragma once

#include <exception>

#include "bindings.h"
#include "headwise/context.h"

namespace headwise::python {

/// Runs on PyTorch's threads if `for_torch`, and lets Ctrl-C stop the call.
[[nodiscard]] Context make_context(bool for_torch);

/// Up to Python 3.13, an interpreter that is ending unwinds any other thread that asks for the GIL, which C++ cannot
/// survive. So that thread stops here for good, as it does in later versions.
class StopIfUnwound {
 public:
  StopIfUnwound() = default;
  StopIfUnwound(const StopIfUnwound&) = delete;
  StopIfUnwound& operator=(const StopIfUnwound&) = delete;
  ~StopIfUnwound();

  /// An exception needs no such word.
  void note_return() { has_returned_ = true; }

 private:
  int exceptions_ = std::uncaught_exceptions();
  bool has_returned_ = false;
};

/// Gives the GIL up or, inside one that did, takes it back, for as long as it lasts.
class GilChange {
 public:
  enum Kind : std::uint8_t { release, acquire };

  explicit GilChange(Kind kind);
  GilChange(const GilChange&) = delete;
  GilChange& operator=(const GilChange&) = delete;
  ~GilChange();

 private:
  Kind kind_;
};

/// Calls `action(context)` without the GIL.
template <class Action>
decltype(auto) run_released(bool for_torch, const Action& action) {
  const Context context = make_context(for_torch);
  const GilChange released(GilChange::release);
  return action(context);
}

/// Calls `action()` with the GIL, from within run_released and on its thread.
template <class Action>
void run_in_python(const Action& action) {
  const GilChange acquired(GilChange::acquire);
  StopIfUnwound guard;
  action();
  guard.note_return();
}

}  // namespace headwise::python
