// ggml's FLASH_ATTN_EXT as calls of the C API.
#pragma once

#include "headwise/c_api.h"
#include "tensor.h"

namespace headwise::ggml {

/// The places in an operation's `src` and `op_params`.
enum Source : std::uint8_t { q_source, k_source, v_source, mask_source, sinks_source, rows_source, source_count };
enum Parameter : std::uint8_t { scale, max_bias, softcap, precision, n_kv_max, parameter_count };

inline constexpr const char* unknown_input = "an input or a setting that is newer than Headwise";

[[nodiscard]] float parameter(const Tensor& operation, Parameter which);

/// What in `operation` cannot be computed exactly, or null. It reads no data.
[[nodiscard]] const char* unsupported_reason(const Tensor& operation);

/// Throws std::bad_alloc.
[[nodiscard]] headwise_status attend(const Tensor& operation, const headwise_context& context);

}  // namespace headwise::ggml
