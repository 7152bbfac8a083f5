#pragma once

#include "engine/core/team.h"
#include "engine/cpu/rows.h"

namespace headwise::cpu {

/// About what so many rows on so many keys cost, at `operations` for each score.
[[nodiscard]] double attention_cost(const Problem& problem, Index rows, Index keys, Index operations);

/// Reads the mask and the bias once. After that a dense causal, window or padding mask costs what the option does.
class Scan {
 public:
  Scan(const Problem& problem, Team& team);

  [[nodiscard]] const ScannedProblem& problem() const { return problem_; }

  [[nodiscard]] double unit_cost(Index operations) const {
    return attention_cost(problem_, problem_.unit_rows(), problem_.keys, operations);
  }

 private:
  ScannedProblem problem_;
};

}  // namespace headwise::cpu
