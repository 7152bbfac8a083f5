#include "engine/cpu/kernels/gradient_rows.h"

#include "engine/core/element.h"
#include "engine/cpu/kernels/amx.h"
#include "engine/cpu/kernels/pairs.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr Index max_panel_columns = 128;

template <class T>
constexpr bool may_pair = std::is_same_v<T, float> && has_bfloat16_pairs;

/// If the pass multiplies pairs, turns the rows into those. A sum over them may end within a step.
template <class T>
void pair_up(const BackwardPlan& plan, Tile<T> tile, Index rows, Index columns) {
  if constexpr (may_pair<T>) {
    const ProductKind* kind = plan.products.others;
    if (kind == nullptr) return;
    Pack<Packing::bfloat16>::rows(tile, rows, columns, tile);
    clear_rows(tile, {ceil_div(rows, 2), ceil_div(rows + kind->step() - 2, 2)}, columns);
  }
}

}  // namespace

template <class T>
GradientRows<T>::GradientRows(const BackwardPlan& plan, const QueryBlock<T>& block, Worker& worker)
    : plan_(plan),
      problem_(plan.problem),
      block_(block),
      queries_(take_padded<T>(worker, plan.block_rows, problem_.head_size)),
      output_gradients_(take_padded<T>(worker, plan.block_rows, problem_.value_size)),
      outputs_(take_padded<T>(worker, plan.products.others != nullptr ? panel_width<T> : 0, problem_.value_size)),
      transposed_gradients_(worker.take<T>(plan.block_rows * problem_.value_size)),
      spare_panel_(worker.take<T>(2 * max_panel_columns * panel_width<T>)),
      shifts_(worker.take<T>(plan.block_rows)),
      reciprocals_(worker.take<T>(plan.block_rows)),
      deltas_(worker.take<T>(plan.block_rows)) {}

template <class T>
void GradientRows<T>::load_rows() {
  block_.load_statistics(plan_.inputs.statistics, shifts_, reciprocals_);
  for (const Panel<T>& panel : block_) {
    if (plan_.dk)
      Transfer<T>::load_rows(block_.rows_of(problem_.q, panel, &Row::query), problem_.head_size,
                             queries_.from(panel.first));
    if (plan_.dv) {
      Transfer<T>::load_rows(block_.rows_of(plan_.inputs.output_gradient, panel, &Row::slot), problem_.value_size,
                             output_gradients_.from(panel.first));
    }
  }
  if (plan_.dk) pair_up(plan_, queries_, block_.row_count(), problem_.head_size);
  if (plan_.dv) pair_up(plan_, output_gradients_, block_.row_count(), problem_.value_size);
}

template <class T>
void GradientRows<T>::load_deltas(Index first, bool compute) {
  T* kept = reinterpret_cast<T*>(plan_.deltas) + first;
  for (const Panel<T>& panel : block_) {
    T* deltas = deltas_ + panel.first;
    if (problem_.v) {
      Transfer<T>::load_panel(block_.rows_of(plan_.inputs.output_gradient, panel, &Row::slot), panel.width,
                              problem_.value_size, 1, transposed_gradients(panel));
      pair_up(plan_, transposed_gradients(panel), problem_.value_size, panel.width);
    }
    for (Index lane = 0; lane < panel.width; lane += lanes<T>) store(deltas + lane, Vec<T>{});
    if (compute) sum_deltas(panel, deltas);
    for (Index lane = 0; lane < panel.count; ++lane) {
      if (compute) kept[panel.first + lane] = deltas[lane];
      deltas[lane] = kept[panel.first + lane];
      if (const Operand& dlse = plan_.inputs.lse_gradient) {
        const Row& row = panel.rows[lane];
        deltas[lane] -=
            static_cast<T>(read_number(problem_.address(dlse, block_.unit().entry, row.head, row.slot), dlse.dtype));
      }
    }
  }
}

/// Sums in the order of dP = V·dO, so that dP − delta is exactly 0 for a row that sees one key, however large.
template <class T>
void GradientRows<T>::sum_deltas(const Panel<T>& panel, T* deltas) {
  if (plan_.products.others != nullptr) return sum_paired_deltas(panel, deltas);
  const Tile<T> outputs{spare_panel_, panel_width<T>};
  for_each_tile(problem_.v ? Range{0, problem_.value_size} : panel.any, max_panel_columns, [&](Range part) {
    const auto load_part = [&](const Operand& operand, Tile<T> destination) {
      Transfer<T>::load_panel(block_.rows_of(operand, panel, &Row::slot, part.begin), panel.width, part.size(), 1,
                              destination);
      return destination;
    };
    load_part(plan_.inputs.output, outputs);
    const Tile<T> gradients = problem_.v ? transposed_gradients(panel).from(part.begin)
                                         : load_part(plan_.inputs.output_gradient, outputs.from(max_panel_columns));
    for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
      Vec<T> sum = load(deltas + lane);
      for (Index column = 0; column < part.size(); ++column) {
        sum = multiply_add(load(outputs.row(column) + lane), load(gradients.row(column) + lane), sum);
      }
      store(deltas + lane, sum);
    }
    return true;
  });
}

/// For the same reason these come from dP's own product, as the diagonal of O·dOᵀ.
template <class T>
void GradientRows<T>::sum_paired_deltas(const Panel<T>& panel, T* deltas) {
  if constexpr (may_pair<T>) {
    const ProductKind& kind = *plan_.products.others;
    const AmxScope amx(&kind);
    const Index size = problem_.value_size;
    Transfer<T>::load_rows(block_.rows_of(plan_.inputs.output, panel, &Row::slot), size, outputs_);
    Pack<Packing::bfloat16>::columns(outputs_, panel.count, size, outputs_);
    const Tile<T> square{spare_panel_, lanes<T>};
    Prefetcher nothing;
    for (Index lane = 0; lane < panel.count; lane += lanes<T>) {
      const Index rows = smaller(lanes<T>, panel.count - lane);
      run_pairs(
          kind,
          {outputs_.from(lane), transposed_gradients(panel).from(0, lane), square, rows, kind.depth_of(size), lanes<T>},
          nothing);
      for (Index row = 0; row < rows; ++row) deltas[lane + row] = square.row(row)[row];
    }
  }
}

template class GradientRows<float>;
template class GradientRows<double>;

}  // namespace headwise::cpu::HEADWISE_ISA
