// What the preloaded library assumes of a ggml: some public functions, and the one private function that it replaces.
#pragma once

#include <string>

#include "../library.h"
#include "../tensor.h"

namespace headwise::ggml {

inline constexpr const char* attention_symbol = "ggml_compute_forward_flash_attn_ext";

/// It takes two arguments, and took six before August 2025. All six registers are passed on, whatever they hold.
using AttentionFunction = void(void* threads, void* operation, void*, void*, void*, void*);

/// The first argument, `ggml_compute_params`.
struct Threads {
  int index, count;
  std::size_t scratch_bytes;
  void *scratch, *pool;
  /// Only where `Interface::has_reference_mode`. It is set to get ggml's plain version, as its tests do.
  std::uint8_t wants_reference;
};

struct Interface {
  struct Arena {
    std::size_t bytes;
    void* memory;
    bool has_no_data;
  };

  explicit Interface(Library& library);

  /// Why this ggml cannot be served, or "". It calls only functions that cannot fail.
  [[nodiscard]] std::string mismatch() const;

  void* (*init)(Arena);
  void (*free)(void* context);
  Tensor* (*new_tensor_4d)(void* context, int type, std::int64_t, std::int64_t, std::int64_t, std::int64_t);
  std::size_t (*quantize_chunk)(int type, const float*, void*, std::int64_t start, std::int64_t rows,
                                std::int64_t columns, const float* importance);
  /// The zeros at the end are for a fork that has added arguments.
  Tensor* (*flash_attn_ext)(void* context, Tensor* q, Tensor* k, Tensor* v, Tensor* mask, float scale, float max_bias,
                            float softcap, void*, void*, void*, double, double);
  void* (*new_graph)(void* context);
  void (*build_forward_expand)(void* graph, Tensor*);
  int (*graph_compute_with_ctx)(void* context, void* graph, int threads);
  const char* (*get_name)(const Tensor*);
  void* (*get_data)(const Tensor*);
  const char* (*type_name)(int type);
  std::size_t (*type_size)(int type);
  bool is_complete;

  // Each of these is null or false in a ggml that does not have it.
  void (*add_sinks)(Tensor* operation, Tensor* sinks);
  Tensor* (*flash_attn_ext_rows)(void* context, Tensor* q, Tensor* k, Tensor* v, Tensor* mask, Tensor* rows,
                                 float scale, float max_bias, float softcap);
  bool has_n_kv_max, has_reference_mode;
};

}  // namespace headwise::ggml
