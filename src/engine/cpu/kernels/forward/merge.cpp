// Joins the splits of a row's keys, always in the same order. Each left a record (m, l, o) of the online softmax:
//
//   M = max m     L = Σ e^(m − M)·l     O = Σ e^(m − M)·o
//
// Memory traffic: each record, of value size + 3 numbers, is read once. A task is one row.
#include "engine/cpu/kernels/forward/task.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
void merge(const ForwardPlan& plan, Worker& worker) {
  const ScannedProblem& problem = plan.problem;
  const Index rows = problem.unit_rows();
  const Index size = plan.value_size;
  T* output = worker.take<T>(round_up(size, lanes<T>));
  for (Index task = 0; worker.next(task);) {
    if (!plan.computes(task)) continue;
    const auto record_of = [&](Index split) {
      return partial_record<T>(plan, (task / rows * plan.splits + split) * rows + task % rows);
    };
    T largest = minus_infinity<T>;
    for (Index split = 0; split < plan.splits; ++split) {
      if (record_of(split)[0] > largest) largest = record_of(split)[0];
    }
    T sum = 0;
    T variance = 0;
    for (Index column = 0; column < size; column += lanes<T>) store(output + column, Vec<T>{});
    for (Index split = 0; split < plan.splits; ++split) {
      const T* record = record_of(split);
      if (record[1] == 0) continue;  // It saw no key, and may have written no output.
      const T weight = exponential(record[0] - softmax_shift(splat(largest)))[0];
      sum += weight * record[1];
      if (plan.inaccurate != nullptr) variance += weight * weight * record[2 + size];
      Index column = 0;
      for (; column + lanes<T> <= size; column += lanes<T>) {
        store(output + column, multiply_add(splat(weight), load(record + 2 + column), load(output + column)));
      }
      for (; column < size; ++column) output[column] += weight * record[2 + column];
    }
    flag_if_inaccurate(plan, task, largest, variance, output);
    const Unit unit = unit_of(problem, task / rows);
    Row row;
    describe_rows(problem, unit, {task % rows, task % rows + 1}, &row);
    finalize_row(plan, unit.entry, row, largest, sum, output);
  }
}

template void merge<float>(const ForwardPlan&, Worker&);
template void merge<double>(const ForwardPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
