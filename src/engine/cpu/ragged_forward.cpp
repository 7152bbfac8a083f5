#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "engine/cpu/backend.h"
#include "engine/cpu/forward_step.h"

namespace headwise::cpu {
namespace {

/// So many sequences are planned at a time, which bounds the memory of the plans.
constexpr Index max_planned_sequences = 512;

/// Consecutive tasks of one step, which one thread takes.
struct Bundle {
  const ForwardStep* step;
  Range tasks;
  double cost;
};

/// Runs one kind of task, of all the steps, as one job. The longest go first, so that the threads end together.
void run_together(const std::vector<ForwardStep>& steps, Index (ForwardStep::*tasks_of)() const,
                  double (ForwardStep::*cost_of)() const, void (ForwardStep::*run)(Worker&) const, Team& team) {
  // About a millisecond, after which a worker looks for a cancellation.
  constexpr double max_cost_of_a_bundle = 1e8;
  double total = 0;
  for (const ForwardStep& step : steps) total += (step.*cost_of)();
  const double share = std::min(total / (8 * team.threads_for(total)), max_cost_of_a_bundle);
  std::vector<Bundle> bundles;
  for (const ForwardStep& step : steps) {
    const Index tasks = (step.*tasks_of)();
    if (tasks == 0) continue;
    const double each = (step.*cost_of)() / static_cast<double>(tasks);
    const auto size = static_cast<Index>(std::clamp(share / each, 1.0, static_cast<double>(tasks)));
    for (Index index = 0; index * size < tasks; ++index) {
      const Range own = piece(index, size, tasks);
      bundles.push_back({&step, own, each * static_cast<double>(own.size())});
    }
  }
  std::ranges::sort(bundles, {}, [](const Bundle& one) { return std::tuple(-one.cost, one.step, one.tasks.begin); });
  const auto work = [&](Worker& worker) {
    for (Index index = 0; worker.next(index);) {
      Scratch scratch;
      Worker part = worker.part(bundles[index].tasks, scratch);
      (bundles[index].step->*run)(part);
    }
  };
  team.run(std::ssize(bundles), total, work, Tasks::uneven);
}

void attend_to_some(const RaggedProblem& ragged, Range sequences, const ForwardResults& results, Team& team) {
  std::vector<ScannedProblem> problems;
  std::vector<ForwardStep> steps;
  problems.reserve(sequences.size());  // The steps refer to them.
  steps.reserve(sequences.size());
  double total = 0;
  for (Index index = sequences.begin; index < sequences.end; ++index) {
    if (ragged.sequences[index].queries.empty()) continue;
    const ForwardResults own{ragged.queries_of(results.output, index), ragged.queries_of(results.lse, index),
                             ragged.queries_of(results.statistics, index)};
    const ScannedProblem& problem = problems.emplace_back(scan(ragged.problem_of(index), team));
    total += steps.emplace_back(problem, ForwardStep::Kind::output, own).cost();
  }
  const int threads = team.threads_for(total);
  for (ForwardStep& step : steps) step.prepare(threads > 1 ? threads * step.cost() / total : 0, team);
  while (!steps.empty()) {
    run_together(steps, &ForwardStep::tasks, &ForwardStep::cost, &ForwardStep::run, team);
    run_together(steps, &ForwardStep::merge_tasks, &ForwardStep::merge_cost, &ForwardStep::merge, team);
    for (const ForwardStep& step : std::exchange(steps, {})) {
      if (const auto again = step.second_attempt()) steps.push_back(*again);
    }
  }
}

}  // namespace

void forward(const RaggedProblem& ragged, const ForwardResults& results, Team& team) {
  if (ragged.whole.heads == 0) return;
  for (Index index = 0; index * max_planned_sequences < ragged.count(); ++index) {
    attend_to_some(ragged, piece(index, max_planned_sequences, ragged.count()), results, team);
  }
}

}  // namespace headwise::cpu
