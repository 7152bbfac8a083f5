#pragma once

#include "bindings.h"
#include "headwise/context.h"

namespace headwise::python {

/// Runs on PyTorch's threads if `for_torch`, and lets Ctrl-C stop the call.
[[nodiscard]] Context make_context(bool for_torch);

/// Calls `action(context)` without the GIL.
template <class Action>
decltype(auto) run_released(bool for_torch, const Action& action) {
  const Context context = make_context(for_torch);
  const nb::gil_scoped_release release;
  return action(context);
}

}  // namespace headwise::python
