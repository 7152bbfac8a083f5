#include "headwise/tensor.h"

#include "engine/core/fail.h"
#include "engine/core/formats.h"
#include "headwise/quantize.h"

namespace headwise {

std::string_view to_string(DType dtype) {
  constexpr std::array names{"float32", "float64", "float16", "bfloat16", "bool", "int32", "int64"};
  if (const Format* format = find_format(dtype)) return format->name;
  return static_cast<std::size_t>(dtype) < names.size() ? names[static_cast<std::size_t>(dtype)] : "unknown";
}

std::int64_t size_of(DType dtype) {
  if (is_quantized(dtype)) return 1;
  return visit_dtype(dtype, []<class S>(Tag<S>) { return Index{sizeof(S)}; });
}

Dims::Dims(std::initializer_list<std::int64_t> values) {
  for (const Index value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (rank_ == max_rank) fail("a tensor can have at most ", max_rank, " dimensions");
  values_[static_cast<std::size_t>(rank_++)] = value;
}

std::string to_string(const Dims& dims) { return concatenate('[', listed(dims), ']'); }

std::int64_t element_count(const Dims& shape) {
  // Leaves room to count bytes and round up. Empty axes are passed over so that strides cannot overflow either.
  constexpr Index limit = Index{1} << 56;
  Index count = 1;
  bool empty = false;
  for (const Index size : shape) {
    if (size < 0) fail("the shape ", shape, " has a negative size");
    empty |= size == 0;
    if (__builtin_mul_overflow(count, larger(size, 1), &count) || count > limit) {
      fail("the shape ", shape, " has more than 2^56 elements");
    }
  }
  return empty ? 0 : count;
}

Dims contiguous_strides(const Dims& shape) {
  (void)element_count(shape);
  Dims strides = shape;
  Index step = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= larger(shape[axis], 1);
  }
  return strides;
}

namespace {

Dims shape_in_bytes(DType kind, Dims shape) {
  if (!is_quantized(kind)) fail_unknown_format(kind);
  (void)element_count(shape);
  if (shape.rank() == 0 || shape[-1] % block_size != 0) {
    fail("the shape ", shape, " cannot be ", kind, "; expected a last size that is a multiple of ", block_size);
  }
  shape[-1] = bytes_of_blocks(kind, shape[-1]);
  return shape;
}

}  // namespace

std::int64_t quantized_bytes(DType kind, const Dims& shape) { return element_count(shape_in_bytes(kind, shape)); }

Dims quantized_strides(DType kind, const Dims& shape) { return contiguous_strides(shape_in_bytes(kind, shape)); }

}  // namespace headwise
