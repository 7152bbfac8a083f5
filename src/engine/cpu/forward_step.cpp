#include "engine/cpu/forward_step.h"

#include <algorithm>
#include <cmath>

#include "engine/core/element.h"

namespace headwise::cpu {
namespace {

/// Large blocks read k and v less often, which pays even where large heads overflow a level-2 cache. They shrink
/// until there are `tasks` tasks, and further if that leaves the threads less idle at the end.
Index block_rows(const ForwardPlan& plan, Index panel_width, Index tasks, double threads, bool is_even) {
  // Staging a block's keys and values takes about as long as so many of its panels do.
  const double staging = plan.products.others != nullptr ? 1.0 : 0.1;
  const Index max_rows = plan.products.others != nullptr ? 768 : 384;
  const Index panels = ceil_div(plan.problem.unit_rows(), panel_width);
  const Index splits = plan.problem.units() * plan.splits;
  const auto time_with = [&](Index size) {
    const double each = static_cast<double>(splits * ceil_div(panels, size)) / threads;
    const double share = static_cast<double>(splits * panels) / threads + each * staging;
    return std::min(is_even ? std::ceil(each) * (static_cast<double>(size) + staging) : HUGE_VAL,
                    share + static_cast<double>(size) / (is_even ? 1 : 4));
  };
  Index best = ceil_div(panels, larger(ceil_div(panels, max_rows / panel_width), ceil_div(tasks, splits)));
  for (Index size = best - 1; threads > 1 && size > 0; --size) {
    if (time_with(size) < 0.98 * time_with(best)) best = size;
  }
  return best * panel_width;
}

/// Where a token's key heads lie side by side, the processor fetches a head's neighbours with it, and a task for each
/// would take twice as long. So a task has several: as many as leave `tasks` tasks.
Index units_together(const ForwardPlan& plan, Index tasks) {
  constexpr Index max_units = 32;
  constexpr Index max_tile_bytes = 512 << 10;
  const ScannedProblem& problem = plan.problem;
  const Index key_bytes = matrix_of(problem, problem.k, 0, 0).bytes_to(problem.head_size);
  const Index value_bytes = matrix_of(problem, problem.v, 0, 0).bytes_to(problem.value_size);
  if (problem.k.head_stride != key_bytes || problem.v.head_stride != value_bytes || key_bytes <= 0 ||
      value_bytes <= 0 || problem.k.head_group != problem.v.head_group) {
    return 1;
  }
  const Index fit = clamped(max_tile_bytes / (decode_tile_keys * (key_bytes + value_bytes)), 1, max_units);
  const Index for_size = ceil_div(problem.units_per_entry(), fit);
  return ceil_div(problem.units_per_entry(), larger(for_size, ceil_div(tasks, problem.batch * plan.splits)));
}

}  // namespace

ForwardStep::ForwardStep(const ScannedProblem& problem, Kind kind, const ForwardResults& results)
    : kernels_(kernels_for(compute_type(problem.q.dtype))),
      kind_(kind),
      plan_{.problem = problem, .results = results, .value_size = kind == Kind::statistics ? 0 : problem.value_size},
      cost_(static_cast<double>(problem.units()) *
            unit_cost(problem, 2 * (problem.head_size + (kind == Kind::weights ? 20 : plan_.value_size)))) {
  if (kind == Kind::weights) return;
  plan_.products = forward_products(plan_.problem, results);
  if (has_few_rows(plan_.problem)) plan_.block_methods = forward_block_methods(plan_.problem, results);
  if (plan_.problem.unit_rows() > max_split_rows) return;
  // Short splits cost 3% more, so they are for sequences that would otherwise make few tasks. Padding must not move
  // the boundaries, so the number of keys has no say in them.
  constexpr Index short_splits_of_a_sequence = 32;
  plan_.short_splits = short_splits_of_a_sequence / plan_.problem.units_per_entry();
  while (plan_.start_of_split(plan_.splits) < plan_.problem.keys) ++plan_.splits;
  // So few rows are soon done with a tile. As in a latent cache, it and the next must both fit a level-2 cache.
  if (plan_.problem.head_size > 256) plan_.tile_keys = forward_tile_keys / 2;
}

void ForwardStep::prepare(double threads, Team& team) {
  const ScannedProblem& problem = plan_.problem;
  // Every thread gets several tasks, and more where the rows see unequal numbers of keys.
  const bool is_even = problem.window_right == unbounded && !problem.segments && !problem.mask && !problem.key_lengths;
  const auto wanted = static_cast<Index>(std::ceil((is_even ? 2 : 4) * threads));
  if (has_few_rows(problem)) {
    plan_.units_together = units_together(plan_, wanted);
  } else {
    plan_.block_rows = block_rows(plan_, kernels_.panel_width, wanted, threads, is_even);
    plan_.blocks = ceil_div(problem.unit_rows(), plan_.block_rows);
    if (threads > 2) plan_.last_splits = smaller(ceil_div(wanted, plan_.blocks), problem.units() * plan_.splits);
  }
  if (plan_.splits > 1) plan_.partials = team.take(partial_bytes());
  // Prefill checks a row itself, unless its values may cancel those of another split.
  if (plan_.block_methods.values != Instruction::multiply_add ||
      (plan_.splits > 1 && plan_.products.others != nullptr)) {
    plan_.inaccurate = reinterpret_cast<bool*>(team.take(problem.units() * problem.unit_rows()));
  }
}

void ForwardStep::run(Worker& worker) const {
  const auto by_blocks = kind_ == Kind::weights ? kernels_.weights : kernels_.prefill;
  (has_few_rows(plan_.problem) ? kernels_.decode : by_blocks)(plan_, worker);
}

Index ForwardStep::merge_tasks() const {
  return plan_.splits > 1 ? plan_.problem.units() * plan_.problem.unit_rows() : 0;
}

std::optional<ForwardStep> ForwardStep::second_attempt() const {
  if (plan_.inaccurate == nullptr || plan_.is_second_attempt) return {};
  bool* const end = plan_.inaccurate + plan_.problem.units() * plan_.problem.unit_rows();
  if (std::find(plan_.inaccurate, end, true) == end) return {};
  ForwardStep again = *this;
  // Scores from pairs of floats are exact already, and the backward pass must meet their very bits.
  const ProductKind* scores = plan_.products.scores;
  again.plan_.products = {scores != nullptr && scores->packing != Packing::int16 ? scores : nullptr};
  again.plan_.block_methods = exact_block_methods(plan_.problem);
  again.plan_.is_second_attempt = true;
  again.plan_.units_together = 1;
  return again;
}

Index ForwardStep::partial_bytes() const {
  if (plan_.splits == 1) return 0;
  return element_count({merge_tasks(), plan_.splits, plan_.partial_size()}) *
         size_of(compute_type(plan_.problem.q.dtype));
}

}  // namespace headwise::cpu
