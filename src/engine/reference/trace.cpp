
#include "engine/core/element.h"
#include "engine/core/views.h"
#include "engine/reference/reference.h"

namespace headwise::reference {

void project(const TensorView& x, const TensorView& weight, const TensorView* bias, const MutableTensorView& result) {
  const Index rows = extent(x.shape, 2);
  const Index inner = extent(x.shape, 1);
  const Index columns = extent(weight.shape, 1);
  const auto checked = [](const char* name, const TensorView& matrix, const Dims& shape) {
    check_floating(name, matrix);
    check_shape(name, matrix, shape);
    return [matrix](Index row, Index column) {
      return read_number(slice_address(matrix, 2, row * matrix.shape[1] + column), matrix.dtype);
    };
  };
  const auto x_at = checked("x", x, {rows, inner});
  const auto weight_at = checked("weight", weight, {inner, columns});
  check_result("result", result, {rows, columns});
  for (Index column = 0; column < columns; ++column) {
    const double shift = bias != nullptr ? checked("bias", *bias, {1, columns})(0, column) : 0;
    for (Index row = 0; row < rows; ++row) {
      double sum = 0;
      for (Index i = 0; i < inner; ++i) sum += x_at(row, i) * weight_at(i, column);
      write_number(slice_address(result, 2, row * columns + column), result.dtype, sum + shift);
    }
  }
}

void trace(const Problem& problem, const MutableTensorView& steps) {
  check_result("steps", steps, {3, problem.heads, problem.queries, problem.keys});
  const Index rows = problem.batch == 0 ? 0 : problem.heads * problem.queries;
  for (Index index = 0; index < rows; ++index) {
    const Row row = compute_row(problem, 0, index / problem.queries, index % problem.queries);
    Index step = 0;
    for (const std::vector<double>* values : {&row.products, &row.scores, &row.exponentials}) {
      const Index first = (step++ * rows + index) * problem.keys;
      for (Index key = 0; key < problem.keys; ++key) {
        write_number(slice_address(steps, 4, first + key), steps.dtype, (*values)[key]);
      }
    }
  }
}

}  // namespace headwise::reference
