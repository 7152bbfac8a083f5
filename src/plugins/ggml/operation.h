// ggml's FLASH_ATTN_EXT as calls of the C API.
#pragma once

#include "ggml.h"
#include "headwise/c_api.h"

namespace headwise::ggml {

/// What in `operation` cannot be computed exactly, or null. It reads no data.
[[nodiscard]] const char* objection(const ggml_tensor& operation);

/// Throws std::bad_alloc.
[[nodiscard]] headwise_status attend(const ggml_tensor& operation, const headwise_context& context);

}  // namespace headwise::ggml
