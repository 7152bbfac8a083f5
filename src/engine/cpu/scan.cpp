#include "engine/cpu/scan.h"

#include <array>
#include <utility>

#include "engine/core/element.h"

namespace headwise::cpu {
namespace {

/// Summarises each distinct row of `operand`. The result is broadcast as `operand` is.
Operand scan_rows(const Problem& problem, const Operand& operand, Team& team) {
  if (!operand || problem.queries == 0) return {};
  struct Axis {
    Index size;
    Index stride;
  };
  std::array<Axis, max_rank> axes{};
  std::size_t rank = 0;
  Index count = 1;
  const auto add_axis = [&](Index size, Index stride) -> Index {
    if (stride == 0) return 0;
    axes[rank++] = {size, stride};
    return std::exchange(count, count * size) * Index{sizeof(RowSummary)};
  };
  Operand summaries{.present = true};
  summaries.row_stride = add_axis(problem.queries, operand.row_stride);
  summaries.head_stride = add_axis(problem.heads, operand.head_stride);
  for (int axis = problem.batch_rank - 1; axis >= 0; --axis) {
    summaries.batch_strides[axis] = add_axis(problem.batch_shape[axis], operand.batch_strides[axis]);
  }
  summaries.data = team.take(count * Index{sizeof(RowSummary)});

  const double cost = static_cast<double>(count) * static_cast<double>(500 + 4 * problem.keys);
  team.for_each(count, cost, [&](Index index) {
    const std::byte* row = operand.data;
    for (Index rest = index, axis = 0; rest > 0; rest /= axes[axis++].size) {
      row += rest % axes[axis].size * axes[axis].stride;
    }
    write(summaries.data + index * Index{sizeof(RowSummary)}, summarize(row, operand, {0, problem.keys}));
  });
  return summaries;
}

}  // namespace

ScannedProblem scan(const Problem& problem, Team& team) {
  return {problem, scan_rows(problem, problem.mask, team), scan_rows(problem, problem.bias, team)};
}

double attention_cost(const Problem& problem, Index rows, Index keys, Index operations) {
  // The exponential is worth about 20 operations, and reading a key from memory about 8 rows of arithmetic.
  const Index visible = smaller(keys, problem.window_left + problem.window_right + 1);
  return static_cast<double>(rows + 8) * static_cast<double>(visible + 8) * static_cast<double>(operations + 20);
}

}  // namespace headwise::cpu
