#include "core/buffer.h"

#include <cstring>

namespace headwise {

// Aligned by hand: glibc's aligned allocator splits its blocks, and then cannot reuse them for the same size.
Buffer::Buffer(Index bytes)
    : memory_(std::make_unique_for_overwrite<std::byte[]>(static_cast<std::size_t>(bytes + cache_line))) {}

std::byte* Buffer::data() const { return next_cache_line(memory_.get()); }

Tensor::Tensor(DType dtype, const Dims& shape)
    : buffer_(element_count(shape) * size_of(dtype)), view_(buffer_.data(), dtype, shape, contiguous_strides(shape)) {}

Tensor Tensor::zeros(DType dtype, const Dims& shape) {
  Tensor tensor(dtype, shape);
  std::memset(tensor.data(), 0, static_cast<std::size_t>(tensor.bytes()));
  return tensor;
}

}  // namespace headwise
