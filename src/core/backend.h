#pragma once

#include <optional>
#include <string>

#include "core/problem.h"
#include "headwise/attention.h"
#include "headwise/context.h"

namespace headwise {

/// One way to compute a validated problem.
struct Backend {
  const char* name;
  /// Why this back end cannot take the problem, or nothing if it can.
  std::optional<std::string> (*refusal)(const Problem&);
  void (*forward)(const Problem&, const ForwardResults&, const Context&);
  /// The gradients keep their arguments' own shapes: a back end sums over whatever was broadcast.
  void (*backward)(const Problem&, const BackwardInputs&, const Gradients&, const Context&);
};

}  // namespace headwise
