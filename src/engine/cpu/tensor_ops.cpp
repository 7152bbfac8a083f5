#include "engine/cpu/tensor_ops.h"

#include <algorithm>
#include <array>

#include "engine/core/element.h"
#include "engine/core/views.h"
#include "engine/cpu/isa.h"

namespace headwise::cpu {
namespace {

// Moving an element takes about as long as this many floating-point operations.
constexpr double element_cost = 16;
constexpr Index chunk_columns = 1024;

/// `view` with exactly `rank` axes, by adding or dropping leading ones of size 1.
template <class Void>
BasicTensorView<Void> with_rank(const BasicTensorView<Void>& view, int rank) {
  BasicTensorView<Void> result(view.data, view.dtype, {}, {});
  for (int axis = -rank; axis < 0; ++axis) {
    const bool added = -axis > view.shape.rank();
    result.shape.push_back(added ? 1 : view.shape[axis]);
    result.strides.push_back(added ? 0 : view.strides[axis]);
  }
  return result;
}

template <class T>
void sum_rows(const MutableTensorView& destination, const TensorView& source, Team& team) {
  const int outer = source.shape.rank() - 1;
  const Index columns = source.shape[-1];
  const Index chunks = ceil_div(columns, chunk_columns);
  TensorView terms = source;
  TensorView first_terms = source;
  first_terms.shape = destination.shape;
  for (int axis = 0; axis < outer; ++axis) {
    terms.shape[axis] /= destination.shape[axis];
    first_terms.strides[axis] *= terms.shape[axis];
  }
  const Index term_count = element_count(leading(terms.shape, 1));
  const Kernels& kernels = kernels_for(dtype_of<T>());
  const double cost = 2 * element_cost * static_cast<double>(element_count(source.shape));
  team.for_each(element_count(leading(destination.shape, 1)) * chunks, cost, [&](Index task) {
    const Range chunk = piece(task % chunks, chunk_columns, columns);
    TensorView own_terms = terms;
    own_terms.data = slice_address(first_terms, outer, task / chunks);
    std::array<T, chunk_columns> row;
    std::array<double, chunk_columns> total;
    std::fill_n(total.begin(), chunk.size(), 0.0);
    const Strided staged{reinterpret_cast<std::byte*>(row.data()), dtype_of<T>(), 0, sizeof(T)};
    for (Index term = 0; term < term_count; ++term) {
      kernels.copy(last_two_axes(source, slice_address(own_terms, outer, term)).from(0, chunk.begin), staged, 1,
                   chunk.size());
      for (Index column = 0; column < chunk.size(); ++column) total[column] += row[column];
    }
    for (Index column = 0; column < chunk.size(); ++column) row[column] = static_cast<T>(total[column]);
    const Strided target = last_two_axes(destination, slice_address(destination, outer, task / chunks));
    kernels.copy(staged, target.from(0, chunk.begin), 1, chunk.size());
  });
}

}  // namespace

Strided last_two_axes(const TensorView& view, const void* data) {
  const Index size = size_of(view.dtype);
  return {static_cast<std::byte*>(const_cast<void*>(data)), view.dtype, view.strides[-2] * size,
          view.strides[-1] * size};
}

void copy_to(const MutableTensorView& destination, const TensorView& source, Team& team) {
  const Index count = element_count(source.shape);
  if (count == 0) return;
  const int rank = std::max(source.shape.rank(), 2);
  const MutableTensorView to = with_rank(destination, rank);
  const TensorView from = with_rank(source, rank);
  const Index rows = from.shape[-2];
  const Index columns = from.shape[-1];
  const Index block_rows = ceil_div(Index{1} << 15, columns);
  const Index blocks = ceil_div(rows, block_rows);
  // Only float64 to float64 needs more than float32 holds.
  const Kernels& kernels = kernels_for(to.dtype == from.dtype ? to.dtype : DType::float32);
  team.for_each(count / (rows * columns) * blocks, element_cost * static_cast<double>(count), [&](Index task) {
    const Range block = piece(task % blocks, block_rows, rows);
    kernels.copy(last_two_axes(from, slice_address(from, rank - 2, task / blocks)).from(block.begin),
                 last_two_axes(to, slice_address(to, rank - 2, task / blocks)).from(block.begin), block.size(),
                 columns);
  });
}

void fill_with_zeros(const MutableTensorView& destination, Team& team) {
  constexpr double zero = 0;
  TensorView zeros(static_cast<const void*>(&zero), destination.dtype, destination.shape, {});
  while (zeros.strides.rank() < zeros.shape.rank()) zeros.strides.push_back(0);
  copy_to(destination, zeros, team);
}

MutableTensorView as_column(MutableTensorView view) {
  view = with_rank(view, max_rank - 1);
  view.shape.push_back(1);
  view.strides.push_back(1);
  return view;
}

void sum_to(const MutableTensorView& destination, const TensorView& source, Team& team) {
  if (element_count(destination.shape) == 0) return;
  const int rank = std::max(source.shape.rank(), 2);
  const MutableTensorView to = with_rank(destination, rank);
  const TensorView from = with_rank(source, rank);
  if (to.shape == from.shape) {
    copy_to(to, from, team);
  } else if (source.dtype == DType::float64) {
    sum_rows<double>(to, from, team);
  } else {
    sum_rows<float>(to, from, team);
  }
}

}  // namespace headwise::cpu
