#pragma once

#include "attention/validate.h"
#include "core/backend.h"
#include "headwise/head_stats.h"

namespace headwise {

/// The fastest back end that takes the problem. Throws InvalidArgument, with each one's reason, if none does.
[[nodiscard]] const Backend& backend_for(const Problem& problem);

void run_forward(const Backend& backend, const Call& call, const Outputs& outputs, const Context& context);

void run_backward(const Backend& backend, const Call& call, const Upstream& upstream, const Gradients& gradients,
                  const Context& context);

void run_head_stats(const Call& call, const HeadStats& results, const Context& context);

}  // namespace headwise
