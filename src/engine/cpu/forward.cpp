#include "engine/core/buffer.h"
#include "engine/core/element.h"
#include "engine/cpu/backend.h"
#include "engine/cpu/forward_step.h"

namespace headwise::cpu {
namespace {

void run_and_merge(const ForwardStep& step, Team& team) {
  team.run(step.tasks(), step.cost(), [&](Worker& worker) { step.run(worker); });
  team.run(step.merge_tasks(), step.merge_cost(), [&](Worker& worker) { step.merge(worker); });
}

/// Runs a step as a job of its own.
void run_alone(ForwardStep step, Team& team) {
  const int threads = team.threads_for(step.cost());
  step.prepare(threads > 1 ? threads : 0, team);
  run_and_merge(step, team);
  if (const auto again = step.second_attempt()) run_and_merge(*again, team);
}

/// Two passes: one finds each row's maximum and sum, and the next writes the weights.
void write_weights(const ScannedProblem& problem, ForwardResults results, Team& team) {
  using Kind = ForwardStep::Kind;
  Tensor statistics;
  if (!results.statistics) {
    statistics = Tensor(compute_type(problem.q.dtype), problem.shape({problem.heads, problem.rows, 2}));
    results.statistics = make_operand(statistics.view(), problem.batch_rank, 3);
  }
  run_alone({problem, Kind::statistics, {.output = {}, .lse = results.lse, .statistics = results.statistics}}, team);
  if (results.output) run_alone({problem, Kind::weights, results}, team);
}

}  // namespace

void forward(const Problem& problem, const ForwardResults& results, Team& team) {
  if (problem.batch == 0 || problem.heads == 0 || problem.rows == 0) return;
  const ScannedProblem scanned = scan(problem, team);
  if (problem.v) {
    run_alone({scanned, ForwardStep::Kind::output, results}, team);
  } else {
    write_weights(scanned, results, team);
  }
}

}  // namespace headwise::cpu
