// Checks the results of a checked call, and runs it. Whether they overlap its inputs is for CallMemory to check.
#pragma once

#include "engine/attention/validate.h"
#include "engine/attention/validate_memory.h"
#include "engine/cpu/backend.h"
#include "headwise/head_stats.h"

namespace headwise {

void run_forward(const Call& call, const Outputs& outputs, const Context& context,
                 const Backend& backend = cpu::backend);

void run_backward(const Call& call, const Upstream& upstream, const Gradients& gradients, const Context& context,
                  const Backend& backend = cpu::backend);

void run_forward(const RaggedCall& call, const Outputs& outputs, const Context& context);

void run_backward(const RaggedCall& call, const Upstream& upstream, const Gradients& gradients, const Context& context);

/// This one does check its results against each other, and against what `memory` reads.
void run_head_stats(const Call& call, const HeadStats& results, const Context& context, CallMemory memory = {});

}  // namespace headwise
