// The order of the backward pass.
//
// dq sums over tiles of keys from the first, dk and dv over blocks of rows from the last, and dbias over the units that
// share it. Every schedule here adds those terms in that order, so the choice may follow the thread count and the bits
// do not. Starting with the last rows halves the longest chain of sums under a causal mask.
#pragma once

#include <vector>

#include "engine/core/team.h"
#include "engine/cpu/isa.h"

namespace headwise::cpu {

/// Units that add to the same part of dbias form a chain, and run one after another.
struct Chains {
  /// The units, with those that share a part together. Empty when nothing is shared.
  std::vector<Index> units;
  Index parts = 0;
  Index units_per_part = 1;
  /// dbias has this many copies, so that a widely shared bias still leaves several chains.
  Index copies = 1;
  Index copy_bytes = 0;

  [[nodiscard]] Index count() const { return parts * copies; }
  [[nodiscard]] Index length() const { return ceil_div(units_per_part, copies); }
};

/// `dbias` is absent, or has one copy of `copy_bytes` so far.
[[nodiscard]] Chains make_chains(const ScannedProblem& problem, const Operand& dbias, Index copy_bytes);

/// With many short chains, a task is a whole chain. Otherwise each unit is cut into a grid of cells, which are taken by
/// antidiagonals. A cell waits only for the two that come before it in its row and its column.
class BackwardSchedule {
 public:
  BackwardSchedule(const BackwardPlan& plan, const Chains& chains, double unit_cost, Team& team);

  void run(decltype(Kernels::backward) kernel);

  /// As find_cell.
  bool find(Index task, Index step, Cell& cell) const;

 private:
  /// Gives the cell unit number `link` of a chain, and its copy of dbias. False past the chain's end.
  bool place(Index chain, Index link, Cell& cell) const;
  [[nodiscard]] Range rows_of_diagonal(Index diagonal) const;

  const BackwardPlan& plan_;
  const ScannedProblem& problem_;
  const Chains& chains_;
  Team& team_;
  double unit_cost_;
  Index sums_bytes_;
  bool whole_chains_;
  /// The rows and keys of a cell, and the cells down and across a unit's grid.
  Index cell_rows_ = 0, cell_keys_ = 0;
  Index height_ = 0, width_ = 0;
  /// How many of a grid's cells come before each antidiagonal, and in all.
  std::vector<Index> diagonal_starts_;
  /// How many chains have their running sums in memory at once.
  Index resident_chains_ = 0;
  std::byte* sums_ = nullptr;
  // The job that is running: these chains, and this unit of each.
  Range wave_;
  Index link_ = 0;
};

}  // namespace headwise::cpu
