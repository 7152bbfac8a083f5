#include "engine/cpu/backward_schedule.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engine/core/element.h"

namespace headwise::cpu {
namespace {

constexpr Index wanted_chains = 16;
constexpr Index max_copy_bytes = Index{16} << 20;
// The running sums may take this much, and more for each thread.
constexpr Index shared_sums_bytes = Index{48} << 20;
constexpr Index sums_bytes_of_a_thread = Index{2} << 20;
// Under half a second. The calling thread cannot look for Ctrl-C while it waits for another's task.
constexpr double max_task_cost = 3e10;

}  // namespace

Chains make_chains(const ScannedProblem& problem, const Operand& dbias, Index copy_bytes) {
  Chains chains{.units = {}, .parts = problem.units()};
  if (!dbias) return chains;
  const auto part_of = [&](Index index) {
    const Unit unit = unit_of(problem, index);
    return problem.address(dbias, unit.entry, unit.first_head);
  };
  chains.units.resize(problem.units());
  std::iota(chains.units.begin(), chains.units.end(), 0);
  chains.units_per_part = std::ranges::count(chains.units, part_of(0), part_of);
  std::ranges::sort(chains.units, {}, [&](Index unit) { return std::pair(part_of(unit), unit); });
  chains.parts = problem.units() / chains.units_per_part;
  chains.copy_bytes = copy_bytes;
  const Index affordable = 1 + max_copy_bytes / larger(copy_bytes, 1);
  chains.copies = std::min({ceil_div(wanted_chains, chains.parts), chains.units_per_part, affordable});
  return chains;
}

BackwardSchedule::BackwardSchedule(const BackwardPlan& plan, const Chains& chains, double unit_cost, Team& team)
    : plan_(plan),
      problem_(plan.problem),
      chains_(chains),
      team_(team),
      unit_cost_(unit_cost),
      sums_bytes_(plan.sums.size * size_of(compute_type(plan.problem.q.dtype))) {
  const Index threads = team.threads_for(unit_cost * static_cast<double>(problem_.units()));
  const Index blocks = ceil_div(problem_.unit_rows(), plan.block_rows);
  const Index tiles = larger(ceil_div(problem_.keys, plan.tile_keys), 1);
  const Index max_sums_bytes = shared_sums_bytes + threads * sums_bytes_of_a_thread;
  const bool balanced = round_up(chains.count(), threads) * 8 <= chains.count() * 9 || smaller(blocks, tiles) < 2;
  const bool brief = unit_cost * static_cast<double>(chains.length()) <= max_task_cost;
  whole_chains_ = balanced && brief && threads * sums_bytes_ <= 2 * max_sums_bytes;
  if (whole_chains_) return;

  resident_chains_ = clamped(max_sums_bytes / larger(sums_bytes_, 1), 1, chains.count());
  resident_chains_ = ceil_div(chains.count(), ceil_div(chains.count(), resident_chains_));
  const auto for_time = static_cast<Index>(std::sqrt(16 * unit_cost / max_task_cost)) + 1;
  cell_rows_ = ceil_div(blocks, larger(for_time, ceil_div(16 * threads, resident_chains_))) * plan.block_rows;
  // Keys are cut less, since each cut loads the rows again.
  cell_keys_ = ceil_div(tiles, larger(for_time, ceil_div(6 * threads, resident_chains_))) * plan.tile_keys;
  height_ = ceil_div(problem_.unit_rows(), cell_rows_);
  width_ = larger(ceil_div(problem_.keys, cell_keys_), 1);
  diagonal_starts_ = {0};
  for (Index diagonal = 0; diagonal < height_ + width_ - 1; ++diagonal) {
    diagonal_starts_.push_back(diagonal_starts_.back() + rows_of_diagonal(diagonal).size());
  }
  sums_ = team.take(resident_chains_ * sums_bytes_);
}

Range BackwardSchedule::rows_of_diagonal(Index diagonal) const {
  return intersect({0, height_}, {diagonal - width_ + 1, diagonal + 1});
}

void BackwardSchedule::run(decltype(Kernels::backward) kernel) {
  const auto body = [&](Worker& worker) { kernel(plan_, *this, worker); };
  if (whole_chains_) {
    team_.run(chains_.count(), unit_cost_ * static_cast<double>(problem_.units()), body);
    return;
  }
  for (Index wave = 0; wave * resident_chains_ < chains_.count(); ++wave) {
    wave_ = piece(wave, resident_chains_, chains_.count());
    for (link_ = 0; link_ < chains_.length(); ++link_) {
      team_.run(wave_.size() * height_ * width_, unit_cost_ * static_cast<double>(wave_.size()), body,
                Tasks::dependent);
    }
  }
}

bool BackwardSchedule::place(Index chain, Index link, Cell& cell) const {
  const Index copy = chain % chains_.copies;
  const Index member = link * chains_.copies + copy;
  if (member >= chains_.units_per_part) return false;
  cell.unit = chains_.units.empty() ? chain : chains_.units[chain / chains_.copies * chains_.units_per_part + member];
  cell.bias_copy = copy * chains_.copy_bytes;
  return true;
}

bool BackwardSchedule::find(Index task, Index step, Cell& cell) const {
  if (whole_chains_) {
    cell = {.rows = {0, problem_.unit_rows()}, .keys = {0, problem_.keys}};
    return place(task, step, cell);
  }
  const Index slot = task % wave_.size();
  const Index number = task / wave_.size();
  const Index diagonal = std::ranges::upper_bound(diagonal_starts_, number) - diagonal_starts_.begin() - 1;
  const Index row = rows_of_diagonal(diagonal).begin + number - diagonal_starts_[diagonal];
  const auto task_before = [&](Index its_row) {
    const Range rows = rows_of_diagonal(diagonal - 1);
    return rows.contains(its_row) ? (diagonal_starts_[diagonal - 1] + its_row - rows.begin) * wave_.size() + slot : -1;
  };
  cell = {.rows = piece(height_ - 1 - row, cell_rows_, problem_.unit_rows()),
          .keys = piece(diagonal - row, cell_keys_, problem_.keys),
          .sums = sums_ + slot * sums_bytes_,
          .after = {task_before(row - 1), task_before(row)}};
  return step == 0 && place(wave_.begin + slot, link_, cell);
}

bool find_cell(const BackwardSchedule& schedule, Index task, Index step, Cell& cell) {
  return schedule.find(task, step, cell);
}

}  // namespace headwise::cpu
