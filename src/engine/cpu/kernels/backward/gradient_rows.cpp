#include "engine/cpu/kernels/backward/gradient_rows.h"

#include "engine/core/element.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
GradientRows<T>::GradientRows(const BackwardPlan& plan, const QueryBlock<T>& block, GradientProducts<T>& products,
                              Worker& worker)
    : plan_(plan),
      problem_(plan.problem),
      block_(block),
      products_(products),
      queries_(take_padded<T>(worker, plan.block_rows, problem_.head_size)),
      output_gradients_(take_padded<T>(worker, plan.block_rows, problem_.value_size)),
      transposed_gradients_(worker.take<T>(plan.block_rows * problem_.value_size)),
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
  if (plan_.dk) products_.pack_rows(queries_, block_.row_count(), problem_.head_size);
  if (plan_.dv) products_.pack_rows(output_gradients_, block_.row_count(), problem_.value_size);
}

template <class T>
void GradientRows<T>::load_deltas(Index first, bool compute) {
  T* kept = reinterpret_cast<T*>(plan_.deltas) + first;
  for (const Panel<T>& panel : block_) {
    T* deltas = deltas_ + panel.first;
    if (problem_.v) {
      Transfer<T>::load_panel(block_.rows_of(plan_.inputs.output_gradient, panel, &Row::slot), panel.width,
                              problem_.value_size, 1, transposed_gradients(panel));
      products_.pack_rows(transposed_gradients(panel), problem_.value_size, panel.width);
    }
    for (Index lane = 0; lane < panel.width; lane += lanes<T>) store(deltas + lane, Vec<T>{});
    if (compute) products_.sum_deltas(panel, transposed_gradients(panel), deltas);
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

template class GradientRows<float>;
template class GradientRows<double>;

}  // namespace headwise::cpu::HEADWISE_ISA
