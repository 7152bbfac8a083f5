// Two passes over the scores: one for each row's maximum and sum, and one that sums up the weights. Strips are fixed
// by one head's shape and joined in order, so the bits depend on neither the threads nor the batch.

#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/element.h"
#include "engine/cpu/backend.h"
#include "engine/cpu/isa.h"
#include "engine/cpu/scan.h"

namespace headwise::cpu {
namespace {

void join_strips(const StatsPlan& plan, Index head, DType type) {
  const ScannedProblem& problem = plan.problem;
  const StatsResults& results = plan.results;
  const Unit unit = unit_of(problem, head);
  const auto put = [&](const Operand& result, double value, Index row = 0, Index column = 0) {
    if (result) write_number(problem.address(result, unit.entry, unit.first_head, row, column), result.dtype, value);
  };
  const auto over_strips = [&](const auto& term) {
    double sum = 0;
    for (Index task = head * plan.strips; task < (head + 1) * plan.strips; ++task) sum += term(task);
    return sum;
  };
  const auto total = [&](Index which) {
    return over_strips([&](Index task) { return plan.totals[task * total_count + which]; });
  };
  const double rows = total(seeing_rows);
  for (Index which = 0; which < seeing_rows; ++which) put(results.means[which], rows == 0 ? 0 : total(which) / rows);
  for (Index target = 0; target < results.target_count; ++target) {
    const double having = total(total_of_target(target) + 1);
    put(results.on_targets, having == 0 ? 0 : total(total_of_target(target)) / having, target);
  }
  for (Index key = 0; key < problem.keys; ++key) {
    const auto term = [&](Index task) {
      return read_number(plan.received + (task * problem.keys + key) * size_of(type), type);
    };
    put(results.received, over_strips(term), key);
  }
  std::vector<double> sums(results.pooled_columns);
  for (Index bin = 0; bin < results.pooled_rows; ++bin) {
    const Range queries{plan.row_bins.start(bin), plan.row_bins.start(bin + 1)};
    sums.assign(sums.size(), 0);
    for (Index task = head * plan.strips; task < (head + 1) * plan.strips; ++task) {
      if (intersect(plan.rows_of(task), queries).empty()) continue;
      const Index row = task * plan.strip_bins + bin - plan.row_bins.of(plan.rows_of(task).begin);
      for (Index column = 0; column < std::ssize(sums); ++column)
        sums[column] += plan.pooled[row * std::ssize(sums) + column];
    }
    for (Index column = 0; column < std::ssize(sums); ++column) {
      put(results.pooled, sums[column] / static_cast<double>(queries.size()), bin, column);
    }
  }
}

}  // namespace

void head_stats(const Problem& given, const StatsResults& results, Team& team) {
  if (given.batch == 0 || given.heads == 0) return;
  Problem by_heads = given;
  by_heads.group = 1;
  const DType type = compute_type(given.q.dtype);
  const Tensor statistics(type, given.shape({given.heads, given.queries, 2}));
  const Operand statistics_operand = make_operand(statistics.view(), given.batch_rank, 3);
  forward(by_heads, {.output = {}, .lse = {}, .statistics = statistics_operand}, team);

  const ScannedProblem problem = scan(by_heads, team);
  const Index heads = problem.units();
  const Index blocks = ceil_div(given.queries, max_backward_rows);
  const Index strip_rows = larger(ceil_div(blocks, larger(8, 64 / given.heads)), 1) * max_backward_rows;
  StatsPlan plan{
      .problem = problem,
      .results = results,
      .statistics = statistics_operand,
      .row_bins = {given.queries, results.pooled_rows},
      .key_bins = {given.keys, results.pooled_columns},
      .block_rows = max_backward_rows,
      .strip_rows = strip_rows,
      .strips = ceil_div(given.queries, strip_rows),
      .strip_bins = smaller(strip_rows * results.pooled_rows / larger(given.queries, 1) + 2, results.pooled_rows)};
  const Index tasks = heads * plan.strips;
  std::vector<double> totals(tasks * total_count);
  std::vector<double> pooled(element_count({tasks, plan.strip_bins, results.pooled_columns}));
  const Tensor received = Tensor::zeros(type, {tasks, given.keys});
  plan.totals = totals.data();
  plan.received = received.data();
  plan.pooled = pooled.data();
  const double cost = static_cast<double>(heads) * unit_cost(problem, 2 * given.head_size + 20);
  team.run(tasks, cost, [&](Worker& worker) { kernels_for(type).head_stats(plan, worker); });
  team.for_each(heads, 50 * static_cast<double>(tasks * given.keys + std::ssize(pooled)),
                [&](Index head) { join_strips(plan, head, type); });
}

}  // namespace headwise::cpu
