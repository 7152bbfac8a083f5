#pragma once

#include "engine/core/team.h"
#include "engine/cpu/rows.h"

namespace headwise::cpu {

/// About what so many rows on so many keys cost, at `operations` for each score.
[[nodiscard]] double attention_cost(const Problem& problem, Index rows, Index keys, Index operations);

/// Reads the mask and the bias once. After that a dense causal, window or padding mask costs what the option does.
[[nodiscard]] ScannedProblem scan(const Problem& problem, Team& team);

[[nodiscard]] inline double unit_cost(const ScannedProblem& problem, Index operations) {
  return attention_cost(problem, problem.unit_rows(), problem.keys, operations);
}

}  // namespace headwise::cpu
