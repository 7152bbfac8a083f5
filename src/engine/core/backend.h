#pragma once

#include "engine/core/problem.h"
#include "engine/core/team.h"
#include "headwise/attention.h"

namespace headwise {

/// The kernels or the reference, so that one test can run either on a validated problem.
struct Backend {
  void (*forward)(const Problem&, const ForwardResults&, Team&);
  /// The gradients keep their arguments' own shapes: a back end sums over whatever was broadcast.
  void (*backward)(const Problem&, const BackwardInputs&, const Gradients&, Team&);
};

}  // namespace headwise
