#include "engine/core/views.h"

#include "engine/core/fail.h"
#include "engine/core/formats.h"

namespace headwise {

Dims leading(const Dims& shape, int count) {
  Dims front;
  for (int axis = 0; axis < shape.rank() - count; ++axis) front.push_back(shape[axis]);
  return front;
}

Dims joined(Dims front, const Dims& back) {
  for (const Index size : back) front.push_back(size);
  return front;
}

namespace {

void check_memory(std::string_view name, const TensorView& view) {
  if (view.shape.rank() != view.strides.rank()) {
    fail(name, " has shape ", view.shape, " but strides ", view.strides, "; expected one stride for each axis");
  }
  if (element_count(view.shape) > 0 && view.data == nullptr) {
    fail(name, " has shape ", view.shape, " but no memory");
  }
}

}  // namespace

void check_view(std::string_view name, const TensorView& view) {
  if (is_quantized(view.dtype)) fail<InvalidType>(name, " has type ", view.dtype, ", which only k and v may have");
  check_memory(name, view);
}

void check_floating_or_quantized(std::string_view name, const TensorView& view) {
  if (!is_quantized(view.dtype)) {
    check_floating(name, view);
    return;
  }
  if (find_format(view.dtype) == nullptr)
    fail<InvalidType>(name, " has type ", view.dtype, "; expected ", format_names());
  check_memory(name, view);
  if (view.shape.rank() == 0 || view.shape[-1] % block_size != 0) {
    fail(name, " has shape ", view.shape, "; in ", view.dtype, ", expected a last size that is a multiple of ",
         block_size);
  }
  if (element_count(view.shape) > 0 && view.strides[-1] != 1) {
    fail(name, " has strides ", view.strides, "; in ", view.dtype, ", expected the last to be 1");
  }
}

void check_floating(std::string_view name, const TensorView& view) {
  check_view(name, view);
  if (!is_floating(view.dtype)) {
    fail<InvalidType>(name, " has type ", view.dtype, "; expected float32, bfloat16, float16 or float64");
  }
}

void check_shape(std::string_view name, const TensorView& view, const Dims& shape) {
  if (view.shape != shape) fail(name, " has shape ", view.shape, "; expected ", shape);
}

void check_result(std::string_view name, const MutableTensorView& view, const Dims& shape) {
  check_floating(name, view);
  check_shape(name, view, shape);
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0 && element_count(view.shape) > 0) {
      fail(name, " has strides ", view.strides, "; a result cannot be broadcast");
    }
  }
}

}  // namespace headwise
