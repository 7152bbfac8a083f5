// Shapes, views of views, and whether tensors share memory.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>
#include <utility>

#include "engine/core/integer.h"
#include "headwise/tensor.h"

namespace headwise {

/// `shape` without its last `count` axes.
[[nodiscard]] Dims leading(const Dims& shape, int count);

/// The size of an axis counted from the end. A missing axis has size 1.
[[nodiscard]] inline Index extent(const Dims& shape, int from_end) {
  return from_end <= shape.rank() ? shape[-from_end] : 1;
}

[[nodiscard]] Dims joined(Dims front, const Dims& back);

/// Throws unless `view` is well formed and holds floating-point numbers.
void check_floating(std::string_view name, const TensorView& view);

/// The same, or quantized ones.
void check_floating_or_quantized(std::string_view name, const TensorView& view);

/// Throws unless `view` is well formed: a stride for each axis, and memory behind its elements, which are no blocks.
void check_view(std::string_view name, const TensorView& view);

void check_shape(std::string_view name, const TensorView& view, const Dims& shape);

/// Throws unless floating-point results of `shape` can be written to `view`, which so cannot be broadcast.
void check_result(std::string_view name, const MutableTensorView& view, const Dims& shape);

/// The address of the `index`th slice, counting through the first `axes` axes with the last one fastest.
template <class Void>
[[nodiscard]] auto* slice_address(const BasicTensorView<Void>& view, int axes, Index index) {
  Index offset = 0;
  for (int axis = axes - 1; axis >= 0 && index > 0; --axis) {
    offset += index % view.shape[axis] * view.strides[axis];
    index /= view.shape[axis];
  }
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(view.data) + offset * size_of(view.dtype);
}

template <class Void>
[[nodiscard]] BasicTensorView<Void> transposed(BasicTensorView<Void> view, int first, int second) {
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

template <class Void>
[[nodiscard]] BasicTensorView<Void> sliced(BasicTensorView<Void> view, int axis, Range range) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (element_count(view.shape) > 0 && !range.empty()) {
    view.data = static_cast<Byte*>(view.data) + range.begin * view.strides[axis] * size_of(view.dtype);
  }
  view.shape[axis] = range.size();
  return view;
}

/// Whether a byte belongs to both. Views that only interleave, as the parts of a packed qkv do, share none. Both must
/// be well formed. Strides so irregular that a short search cannot tell count as sharing.
[[nodiscard]] bool overlaps(const TensorView& first, const TensorView& second);

/// The same for two elements of one view.
[[nodiscard]] bool overlaps_itself(const TensorView& view);

}  // namespace headwise
