#include "headwise/head_stats.h"

#include "engine/attention/run.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"

namespace headwise {

void run_head_stats(const Call& call, const HeadStats& results, const Context& context, CallMemory memory) {
  const Problem& problem = call.problem();
  const auto operand = [&](std::string_view name, const std::optional<MutableTensorView>& view, const Dims& inner) {
    if (!view) return Operand{};
    memory.writes(name, *view);
    check_result(name, *view, joined(leading(call.output_shape(), 2), inner));
    return make_operand(*view, problem.batch_rank, 1 + inner.rank());
  };
  cpu::StatsResults checked{
      .means = {operand("entropy", results.entropy, {}), operand("mean_distance", results.mean_distance, {}),
                operand("max_weight", results.max_weight, {}), operand("previous", results.previous, {}),
                operand("same", results.same, {}), operand("next", results.next, {}),
                operand("first", results.first, {})},
      .received = operand("received", results.received, {problem.keys})};
  if (results.pooled) {
    checked.pooled_rows = clamped(extent(results.pooled->shape, 2), smaller(problem.queries, 1), problem.queries);
    checked.pooled_columns = clamped(extent(results.pooled->shape, 1), smaller(problem.keys, 1), problem.keys);
    checked.pooled = operand("pooled", results.pooled, {checked.pooled_rows, checked.pooled_columns});
  }
  if (results.top_weights.has_value() != results.top_keys.has_value()) fail("top_weights and top_keys go together");
  std::optional<MutableTensorView> keys = results.top_keys;  // `memory` refers to it until the end.
  if (results.top_weights && keys) {
    checked.top = clamped(extent(results.top_weights->shape, 1), 1, max_top_weights);
    checked.top_weights = operand("top_weights", results.top_weights, {problem.queries, checked.top});
    if (keys->dtype != DType::int32) fail<InvalidType>("top_keys has type ", keys->dtype, "; expected int32");
    keys->dtype = DType::float32;  // For the checks of a result, which it passes in a type of the same size.
    checked.top_keys = operand("top_keys", keys, {problem.queries, checked.top});
  }
  const auto input = [&](std::string_view name, const TensorView& view, const Dims& inner) {
    check_view(name, view);
    check_shape(name, view, joined(leading(call.output_shape(), 2), inner));
    return make_operand(view, problem.batch_rank, 1 + inner.rank());
  };
  if (results.query_weights) {
    check_floating("query_weights", *results.query_weights);
    checked.query_weights = input("query_weights", *results.query_weights, {problem.queries});
  }
  if (results.targets.has_value() != results.on_targets.has_value()) fail("targets and on_targets go together");
  if (const auto& targets = results.targets) {
    if (targets->dtype != DType::int32) fail<InvalidType>("targets has type ", targets->dtype, "; expected int32");
    checked.target_count = clamped(extent(targets->shape, 1), 1, max_targets);
    checked.targets = input("targets", *targets, {problem.queries, checked.target_count});
    checked.on_targets = operand("on_targets", results.on_targets, {checked.target_count});
  }
  Team team(context);
  cpu::head_stats(problem, checked, team);
}

void head_stats(const TensorView& q, const TensorView& k, const HeadStats& results, const Options& options,
                const Context& context) {
  const Call call(q, k, nullptr, options);
  CallMemory memory;
  memory.reads(q, k, nullptr, options).reads("query_weights", results.query_weights).reads("targets", results.targets);
  run_head_stats(call, results, context, memory);
}

}  // namespace headwise
