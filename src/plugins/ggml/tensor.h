// ggml's tensor. The back end takes it from the headers that it is compiled against. The preloaded library has none, so
// it declares the layout that has held since January 2025, and checks that in each ggml that it meets.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef HEADWISE_GGML_VERSION
#include "ggml.h"
#endif

namespace headwise::ggml {

#ifdef HEADWISE_GGML_VERSION
using Tensor = ggml_tensor;
#else
struct Tensor {
  std::int32_t type;
  void* buffer;
  /// The sizes, and the strides in bytes, from the innermost axis on.
  std::int64_t ne[4];
  std::size_t nb[4];
  std::int32_t op;
  std::int32_t op_params[16];
  std::int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  std::size_t view_offs;
  void* data;
  char name[64];
};
#endif

/// Model files hold these numbers, so they never change.
namespace type {
inline constexpr int f32 = 0, f16 = 1, q4_0 = 2, q8_0 = 8, i32 = 26, bf16 = 30;
}

}  // namespace headwise::ggml
