// How a forward task is found from its number, and how a row ends.
#pragma once

#include "engine/cpu/kernels/tiles/transfer.h"

namespace headwise::cpu::HEADWISE_ISA {

/// A block of a unit's rows, on one split of its keys.
struct ForwardTask {
  Unit unit;
  Range rows;
  Range keys;
  /// The number of its unit's first row among all the units' rows, and that of the row's record for this split.
  Index first_row, first_partial;
};

/// A unit's tasks stay together, so its keys stay in the cache. Its last rows come first: under a causal mask
/// they take longest. The last units take turns, so that the threads end on short tasks.
HEADWISE_INLINE ForwardTask forward_task(const ForwardPlan& plan, Index task) {
  const ScannedProblem& problem = plan.problem;
  const Index first_of_last = problem.units() * plan.splits - plan.last_splits;
  const Index late = task - first_of_last * plan.blocks;
  const Index unit_split = late < 0 ? task / plan.blocks : first_of_last + late % plan.last_splits;
  const Index from_end = late < 0 ? task % plan.blocks : late / plan.last_splits;
  const Range rows = piece(plan.blocks - 1 - from_end, plan.block_rows, problem.unit_rows());
  const Range keys = plan.keys_of_split(unit_split % plan.splits);
  const Index unit = unit_split / plan.splits;
  return {unit_of(problem, unit), rows, keys, unit * problem.unit_rows(), unit_split * problem.unit_rows()};
}

/// The maximum, the sum, the unnormalised output, and then its variance.
template <class T>
HEADWISE_INLINE T* partial_record(const ForwardPlan& plan, Index index) {
  return reinterpret_cast<T*>(plan.partials) + index * plan.partial_size();
}

/// Tells the plan whether rounding to integers may have moved a row too far. It is counted through all the units.
template <class T>
HEADWISE_INLINE void flag_if_inaccurate(const ForwardPlan& plan, Index row, T row_max, T variance, const T* output) {
  if (plan.inaccurate == nullptr || plan.is_second_attempt) return;
  Vec<T> squares{};
  for (Index column = 0; column < plan.value_size; column += lanes<T>)
    squares = multiply_add(load(output + column), load(output + column), squares);
  const bool is_huge = row_max != minus_infinity<T> && __builtin_fabs(row_max) >= max_rounded_score;
  plan.inaccurate[row] = is_huge || variance > sum_of_lanes(squares)[0] * (max_deviation * max_deviation);
}

/// Lets the sink join the row's softmax, writes its statistics and log-sum-exp, and returns what its unnormalised
/// output is to be multiplied by: 0 if it saw no key.
template <class T>
HEADWISE_INLINE T finalize_softmax(const ForwardPlan& plan, Index entry, const Row& row, T row_max, T sum) {
  const ScannedProblem& problem = plan.problem;
  T share = sum == 0 ? 0 : static_cast<T>(problem.dropout.kept_scale);
  const T factor = share == 0 ? 0 : share / sum;
  double uncounted = 0;
  if (problem.alibi && sum != 0) {
    // The sum makes up for the rounding of the true maximum.
    const AlibiRemainder remainder = alibi_remainder(problem, entry, row);
    const T whole = remainder.added_to(row_max);
    const auto rescale = static_cast<T>(__builtin_exp(row_max - remainder.taken_from(whole)));
    uncounted = remainder.uncounted;
    share *= rescale;
    sum *= rescale;
    row_max = whole;
  }
  if (problem.sinks) {
    const auto sink = static_cast<T>(read_number(problem.address(problem.sinks, entry, row.head), problem.sinks.dtype));
    if (sink > row_max) {
      const auto rescale = static_cast<T>(__builtin_exp(row_max - sink));
      share *= rescale;
      sum = sum * rescale + 1;
      row_max = sink;
      uncounted = 0;
    } else if (sink != minus_infinity<T>) {
      sum += static_cast<T>(__builtin_exp(sink - row_max));
    }
  }
  if (const Operand& statistics = plan.results.statistics) {
    std::byte* record = problem.address(statistics, entry, row.head, row.slot);
    write(record, row_max);
    write(record + statistics.column_stride, sum);
  }
  if (const Operand& lse = plan.results.lse) {
    write_number(problem.address(lse, entry, row.head, row.slot), lse.dtype, row_max + __builtin_log(sum) + uncounted);
  }
  if (!problem.sinks) return factor;  // The same bits as when only the output is wanted.
  return share == 0 ? 0 : share / sum;
}

/// The same for a row whose unnormalised output lies in `output`, which it also writes.
template <class T>
HEADWISE_INLINE void finalize_row(const ForwardPlan& plan, Index entry, const Row& row, T row_max, T sum, T* output) {
  const T factor = finalize_softmax(plan, entry, row, row_max, sum);
  if (plan.value_size == 0) return;
  for (Index column = 0; factor == 0 && column < plan.value_size; ++column) output[column] = 0;
  Transfer<T>::store_rows({output, 0}, 1, plan.value_size, factor,
                          matrix_of(plan.problem, plan.results.output, entry, row.head).from(row.slot));
}

}  // namespace headwise::cpu::HEADWISE_ISA
