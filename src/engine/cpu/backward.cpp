// Gives the backward kernel somewhere to write, runs it, and sums what was broadcast.
#include <cmath>
#include <utility>
#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/element.h"
#include "engine/core/views.h"
#include "engine/cpu/backend.h"
#include "engine/cpu/backward_schedule.h"
#include "engine/cpu/isa.h"
#include "engine/cpu/scan.h"
#include "engine/cpu/tensor_ops.h"

namespace headwise::cpu {
namespace {

class Backward {
 public:
  Backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients, Team& team)
      : team_(team),
        problem_(scan(problem, team)),
        gradients_(gradients),
        type_(compute_type(problem.q.dtype)),
        plan_{.problem = problem_, .inputs = inputs} {}

  void run() {
    place_input_gradients();
    const Chains chains = place_bias_gradient();
    choose_sizes();
    plan_.products = backward_products(problem_, plan_.inputs, gradients_);
    if (gradients_.q || gradients_.k || gradients_.bias || gradients_.sinks) {
      plan_.deltas = team_.take(element_count({problem_.units(), problem_.unit_rows()}) * size_of(type_));
    }
    const double cost = unit_cost(problem_, 6 * problem_.head_size + 4 * problem_.value_size);
    const Kernels& kernels = kernels_for(type_);
    BackwardSchedule(plan_, chains, cost, team_)
        .run(has_few_rows(problem_) ? kernels.decode_backward : kernels.backward);

    if (chains.copies > 1) sum_bias_copies();
    if (gradients_.sinks || bias_is_constant_in_rows()) add_row_gradients();
    for (const auto& [gradient, temporary] : temporaries_) sum_to(gradient, temporary.view(), team_);
  }

 private:
  /// Where to write a gradient: the caller's memory if that will do, and otherwise a temporary that is summed down to
  /// the caller's shape at the end. The writer needs `shape`. If it `adds`, it needs zeros of `type`, too.
  Operand target(const MutableTensorView& gradient, const Dims& shape, DType type, bool adds, int inner_axes = 3) {
    const bool in_place = element_count(shape) == element_count(gradient.shape) && (!adds || gradient.dtype == type);
    const MutableTensorView& view =
        in_place ? gradient : temporaries_.emplace_back(gradient, Tensor(type, shape)).second.view();
    if (adds) fill_with_zeros(view, team_);
    return make_operand(view, problem_.batch_rank, inner_axes);
  }

  /// Gives the plan its dq, dk and dv.
  void place_input_gradients() {
    const ScannedProblem& p = problem_;
    if (gradients_.q) {
      const bool adds = p.selected_queries != nullptr;
      plan_.dq = target(*gradients_.q, p.shape({p.heads, p.queries, p.head_size}), type_, adds);
    }
    if (gradients_.k) {
      plan_.dk = target(*gradients_.k, p.shape({p.units_per_entry(), p.keys, p.head_size}), type_, false);
      plan_.dk.head_group = p.group;
    }
    if (gradients_.v) {
      plan_.dv = target(*gradients_.v, p.shape({p.units_per_entry(), p.keys, p.value_size}), type_, false);
      plan_.dv.head_group = p.group;
    }
  }

  [[nodiscard]] bool bias_is_constant_in_rows() const {
    const bool is_one_key_of_many = problem_.keys == 1 && problem_.all_keys() > 1;
    return gradients_.bias && extent(gradients_.bias->shape, 1) == 1 && !is_one_key_of_many;
  }

  /// Gives the plan its dbias, and says which units must take turns because they add to the same part of it.
  Chains place_bias_gradient() {
    const ScannedProblem& p = problem_;
    if (!gradients_.bias || bias_is_constant_in_rows() || p.keys == 0) return make_chains(p, {}, 0);
    const MutableTensorView& gradient = *gradients_.bias;
    if (extent(gradient.shape, 2) == 1) {
      // A bias over keys alone is small enough for each head to have its own.
      plan_.dbias = target(gradient, p.shape({p.heads, 1, p.keys}), type_, true);
      return make_chains(p, {}, 0);
    }
    const Index count = element_count(gradient.shape);
    const TensorView pattern(gradient.data, DType::boolean, gradient.shape, contiguous_strides(gradient.shape));
    Chains chains = make_chains(p, make_operand(pattern, p.batch_rank, 3), count * size_of(type_));
    if (chains.copies == 1) {
      plan_.dbias = target(gradient, gradient.shape, type_, true);
    } else {
      bias_copies_ = Tensor(type_, {chains.copies, count});
      fill_with_zeros(bias_copies_.view(), team_);
      plan_.dbias = make_operand(first_bias_copy(), p.batch_rank, 3);
    }
    return chains;
  }

  [[nodiscard]] TensorView first_bias_copy() const {
    const Dims shape = gradients_.bias.value_or(MutableTensorView()).shape;
    return {bias_copies_.view().data, type_, shape, contiguous_strides(shape)};
  }

  void sum_bias_copies() {
    sum_to(sliced(bias_copies_.view(), 0, {0, 1}), bias_copies_.view(), team_);
    if (gradients_.bias) sum_to(*gradients_.bias, first_bias_copy(), team_);
  }

  /// The rows of a block, and where a unit's running sums lie.
  void choose_sizes() {
    const Index width = kernels_for(type_).panel_width;
    const Index lanes = kernels_for(type_).lanes;
    if (has_few_rows(problem_)) {
      plan_.block_rows = problem_.unit_rows();
      plan_.tile_keys = decode_tile_keys;
      plan_.sums.size = round_up(plan_.block_rows * round_up(problem_.head_size, lanes), cache_line);
      return;
    }
    // A block's rows are held in five forms, which must fit a level-2 cache beside a tile of keys.
    const bool narrow_heads = (problem_.head_size + problem_.value_size) * size_of(type_) <= 512;
    const Index blocks = ceil_div(problem_.unit_rows(), narrow_heads ? max_backward_rows : max_backward_rows / 2);
    plan_.block_rows = round_up(ceil_div(problem_.unit_rows(), blocks), width);
    SumsLayout& sums = plan_.sums;
    sums.keys = blocks == 1 ? smaller(backward_tile_keys, problem_.keys) : problem_.keys;
    sums.key_stride = plan_.dk ? round_up(problem_.head_size, lanes) : 0;
    sums.value_stride = plan_.dv ? round_up(problem_.value_size, lanes) : 0;
    sums.dv_start = sums.keys * sums.key_stride;
    sums.dq_start = sums.dv_start + sums.keys * sums.value_stride;
    const Index dq_size = plan_.dq ? round_up(problem_.unit_rows(), width) * problem_.head_size : 0;
    sums.size = round_up(sums.dq_start + dq_size, cache_line);
  }

  /// The gradients that need no keys. With w the sink's weight and Δ = delta − dlse, dsink = −w·Δ, and a bias
  /// that is the same for all of a row's keys gets Σ dS = dlse + w·Δ.
  void add_row_gradients() {
    const ScannedProblem& p = problem_;
    Operand dsinks;
    Operand dbias;
    if (gradients_.sinks) dsinks = target(as_column(*gradients_.sinks), p.shape({p.heads, 1}), DType::float64, true, 2);
    if (gradients_.bias && bias_is_constant_in_rows()) {
      dbias = target(*gradients_.bias, p.shape({p.heads, extent(gradients_.bias->shape, 2), 1}), DType::float64, true);
    }
    const Index heads = p.units() * p.group;
    team_.for_each(heads, 2e3 * static_cast<double>(heads * p.rows), [&](Index task) {
      const Unit unit = unit_of(p, task / p.group);
      const Index head = unit.first_head + task % p.group;
      for (Index slot = 0; slot < p.rows; ++slot) {
        const std::byte* delta =
            plan_.deltas + (task / p.group * p.unit_rows() + slot * p.group + task % p.group) * size_of(type_);
        const auto get = [&](const Operand& operand, Index column = 0) {
          return operand ? read_number(p.address(operand, unit.entry, head, slot, column), operand.dtype) : 0;
        };
        const auto add = [&](const Operand& operand, double term) {
          if (!operand) return;
          std::byte* total = p.address(operand, unit.entry, head, p.query_of(slot));
          write(total, read<double>(total) + term);
        };
        const double sum = get(plan_.inputs.statistics, 1);
        if (sum == 0) continue;
        const double sink_weight = p.sinks ? std::exp(get(p.sinks) - get(plan_.inputs.statistics, 0)) / sum : 0;
        const double dlse = get(plan_.inputs.lse_gradient);
        const double dsink = -sink_weight * (read_number(delta, type_) - dlse);
        add(dsinks, dsink);
        add(dbias, dlse - dsink);
      }
    });
  }

  Team& team_;
  ScannedProblem problem_;
  const Gradients& gradients_;
  DType type_;
  BackwardPlan plan_;
  /// Each with the gradient that it stands in for.
  std::vector<std::pair<MutableTensorView, Tensor>> temporaries_;
  Tensor bias_copies_;
};

}  // namespace

void backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients, Team& team) {
  if (problem.batch > 0 && problem.heads > 0 && problem.rows > 0) {
    Backward(problem, inputs, gradients, team).run();
    return;
  }
  for (const auto& gradient : {gradients.q, gradients.k, gradients.v, gradients.bias, gradients.sinks}) {
    if (gradient) fill_with_zeros(*gradient, team);
  }
}

}  // namespace headwise::cpu
