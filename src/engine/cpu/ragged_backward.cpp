// No two sequences share a row of a gradient. So the long ones take all the threads in turn, and the others one each.
#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/views.h"
#include "engine/cpu/backend.h"
#include "engine/cpu/scan.h"
#include "engine/cpu/tensor_ops.h"

namespace headwise::cpu {
namespace {

/// `sinks` is [sequences, heads, 1], and takes each sequence's share of their gradient.
void run_one(const RaggedProblem& ragged, Index index, const BackwardInputs& inputs, const Gradients& gradients,
             const Tensor& sinks, Team& team) {
  const RaggedProblem::Sequence& sequence = ragged.sequences[index];
  const auto part = [](const std::optional<MutableTensorView>& all, Range tokens) {
    return all ? std::optional(transposed(sliced(*all, 0, tokens), 0, 1)) : std::nullopt;
  };
  Gradients own{part(gradients.q, sequence.queries), part(gradients.k, sequence.keys),
                part(gradients.v, sequence.keys)};
  if (gradients.sinks) {
    own.sinks = MutableTensorView(slice_address(sinks.view(), 1, index), DType::float64, {ragged.whole.heads}, {1});
  }
  const auto rows = [&](const Operand& operand) { return ragged.queries_of(operand, index); };
  backward(ragged.problem_of(index),
           {rows(inputs.output), rows(inputs.statistics), rows(inputs.output_gradient), rows(inputs.lse_gradient)}, own,
           team);
  for (const auto& gradient : {gradients.k, gradients.v}) {
    if (gradient) fill_with_zeros(sliced(*gradient, 0, {sequence.keys.end, sequence.keys_end}), team);
  }
}

}  // namespace

void backward(const RaggedProblem& ragged, const BackwardInputs& inputs, const Gradients& gradients, Team& team) {
  const Problem& whole = ragged.whole;
  const Tensor sinks = gradients.sinks ? Tensor(DType::float64, {ragged.count(), whole.heads, 1}) : Tensor();
  const auto cost = [&](Index index) {
    const RaggedProblem::Sequence& sequence = ragged.sequences[index];
    return static_cast<double>(whole.heads) * attention_cost(whole, sequence.queries.size(), sequence.keys.size(),
                                                             6 * whole.head_size + 4 * whole.value_size);
  };
  std::vector<Index> order(ragged.count());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Index index) { return std::pair(-cost(index), index); });
  double left = 0;
  for (const Index index : order) left += cost(index);
  auto next = order.begin();
  for (; next != order.end() && cost(*next) * 3 * team.threads_for(left) > left; ++next) {
    run_one(ragged, *next, inputs, gradients, sinks, team);
    left -= cost(*next);
  }
  const auto work = [&](Worker& worker) {
    const Context alone{.threads = 1, .cancel = team.context().cancel, .interrupted = [&] { return worker.stopped(); }};
    for (Index task = 0; worker.next(task);) {
      Team own(alone);
      run_one(ragged, next[task], inputs, gradients, sinks, own);
    }
  };
  team.run(order.end() - next, left, work, Tasks::uneven);
  if (gradients.sinks) sum_to(as_column(*gradients.sinks), sinks.view(), team);
}

}  // namespace headwise::cpu
