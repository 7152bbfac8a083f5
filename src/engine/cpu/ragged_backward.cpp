// No two sequences share a row of a gradient. So the long ones take all the threads in turn, and the others one each.
#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/views.h"
#include "engine/cpu/backend.h"
#include "engine/cpu/ragged.h"
#include "engine/cpu/scan.h"
#include "engine/cpu/tensor_ops.h"

namespace headwise::cpu {
namespace {

class RaggedBackward {
 public:
  RaggedBackward(const RaggedProblem& ragged, const BackwardInputs& inputs, const Gradients& gradients)
      : ragged_(ragged), inputs_(inputs), gradients_(gradients) {
    if (gradients.sinks) sinks_ = Tensor(DType::float64, {ragged.count(), ragged.whole.heads, 1});
  }

  void run(Team& team) const {
    std::vector<Index> order(ragged_.count());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](Index index) { return std::pair(-cost(index), index); });
    double left = 0;
    for (const Index index : order) left += cost(index);
    auto next = order.begin();
    for (; next != order.end() && cost(*next) * 3 * team.threads_for(left) > left; ++next) {
      run_one(*next, team);
      left -= cost(*next);
    }
    const auto work = [&](Worker& worker) {
      const Context alone{
          .threads = 1, .cancel = team.context().cancel, .interrupted = [&] { return worker.stopped(); }};
      for (Index task = 0; worker.next(task);) {
        Team own(alone);
        run_one(next[task], own);
      }
    };
    team.run(order.end() - next, left, work, Tasks::uneven);
    if (gradients_.sinks) sum_sinks(*gradients_.sinks, team);
  }

 private:
  [[nodiscard]] double cost(Index index) const {
    const Problem& whole = ragged_.whole;
    const RaggedProblem::Sequence& sequence = ragged_.sequences[index];
    return static_cast<double>(whole.heads) * attention_cost(whole, sequence.queries.size(), sequence.keys.size(),
                                                             6 * whole.head_size + 4 * whole.value_size);
  }

  void run_one(Index index, Team& team) const {
    const RaggedProblem::Sequence& sequence = ragged_.sequences[index];
    const auto part = [](const std::optional<MutableTensorView>& all, Range tokens) {
      return all ? std::optional(transposed(sliced(*all, 0, tokens), 0, 1)) : std::nullopt;
    };
    Gradients own{part(gradients_.q, sequence.queries), part(gradients_.k, sequence.keys),
                  part(gradients_.v, sequence.keys)};
    if (gradients_.sinks) {
      own.sinks = MutableTensorView(slice_address(sinks_.view(), 1, index), DType::float64, {ragged_.whole.heads}, {1});
    }
    const auto rows = [&](const Operand& operand) { return ragged_.queries_of(operand, index); };
    backward(
        ragged_.problem_of(index),
        {rows(inputs_.output), rows(inputs_.statistics), rows(inputs_.output_gradient), rows(inputs_.lse_gradient)},
        own, team);
    for (const auto& gradient : {gradients_.k, gradients_.v}) {
      if (gradient) fill_with_zeros(sliced(*gradient, 0, {sequence.keys.end, sequence.keys_end}), team);
    }
  }

  void sum_sinks(MutableTensorView gradient, Team& team) const {
    if (sinks_.bytes() == 0) {
      fill_with_zeros(gradient, team);
      return;
    }
    if (gradient.shape.rank() > 2) {  // Leading axes of size 1.
      gradient = {gradient.data,
                  gradient.dtype,
                  {gradient.shape[-2], gradient.shape[-1]},
                  {gradient.strides[-2], gradient.strides[-1]}};
    }
    sum_to(as_column(gradient), sinks_.view(), team);
  }

  const RaggedProblem& ragged_;
  const BackwardInputs& inputs_;
  const Gradients& gradients_;
  /// [sequences, heads, 1]
  Tensor sinks_;
};

}  // namespace

void backward(const RaggedProblem& ragged, const BackwardInputs& inputs, const Gradients& gradients, Team& team) {
  RaggedBackward(ragged, inputs, gradients).run(team);
}

}  // namespace headwise::cpu
