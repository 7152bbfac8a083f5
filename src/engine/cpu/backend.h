// The CPU back end's entry points. Each takes a checked problem.
#pragma once

#include "engine/core/backend.h"
#include "engine/core/ragged.h"
#include "engine/cpu/stats_plan.h"

namespace headwise::cpu {

void forward(const Problem& problem, const ForwardResults& results, Team& team);

void backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients, Team& team);

inline constexpr Backend backend{forward, backward};

/// Sequences of different lengths. Each takes the kernel that it would alone, and their tasks share the threads.
void forward(const RaggedProblem& ragged, const ForwardResults& results, Team& team);

/// The gradients of q, k and v are [tokens, heads, size].
void backward(const RaggedProblem& ragged, const BackwardInputs& inputs, const Gradients& gradients, Team& team);

void head_stats(const Problem& given, const StatsResults& results, Team& team);

}  // namespace headwise::cpu
