#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/integer.h"
#include "headwise/tensor.h"

namespace headwise {

inline constexpr Index cache_line = 64;

[[nodiscard]] inline std::byte* next_cache_line(void* address) {
  return static_cast<std::byte*>(address) + (-reinterpret_cast<std::uintptr_t>(address) % cache_line);
}

/// Uninitialised memory that starts on a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index bytes);

  [[nodiscard]] std::byte* data() const;

 private:
  std::unique_ptr<std::byte[]> memory_;
};

/// A contiguous tensor that owns its memory, which starts uninitialised.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, const Dims& shape);

  [[nodiscard]] static Tensor zeros(DType dtype, const Dims& shape);
  [[nodiscard]] const MutableTensorView& view() const { return view_; }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(view_.data); }
  [[nodiscard]] Index bytes() const { return element_count(view_.shape) * size_of(view_.dtype); }

 private:
  Buffer buffer_;
  MutableTensorView view_;
};

}  // namespace headwise
