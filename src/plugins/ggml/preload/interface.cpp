#include "interface.h"

#include <algorithm>
#include <string_view>

namespace headwise::ggml {

Interface::Interface(Library& library) {
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = library.find<Function>(name);
  };
  find(init, "ggml_init");
  find(free, "ggml_free");
  find(new_tensor_4d, "ggml_new_tensor_4d");
  find(quantize_chunk, "ggml_quantize_chunk");
  find(flash_attn_ext, "ggml_flash_attn_ext");
  find(new_graph, "ggml_new_graph");
  find(build_forward_expand, "ggml_build_forward_expand");
  find(graph_compute_with_ctx, "ggml_graph_compute_with_ctx");
  find(get_name, "ggml_get_name");
  find(get_data, "ggml_get_data");
  find(type_name, "ggml_type_name");
  find(type_size, "ggml_type_size");
  is_complete = library.is_complete();
  find(add_sinks, "ggml_flash_attn_ext_add_sinks");
  find(flash_attn_ext_rows, "ggml_flash_attn_ext_rows");
  has_n_kv_max = library.find<void()>("ggml_flash_attn_ext_set_n_kv_max") != nullptr;
  has_reference_mode = library.find<void()>("ggml_backend_cpu_set_use_ref") != nullptr;
}

std::string Interface::mismatch() const {
  if (!is_complete) return "it lacks functions that Headwise needs to check it";
  if (add_sinks == nullptr) return "it is from before August 2025";
  // These accessors read the last fields in use, so they find them only if all before are as long as ours.
  struct {
    Tensor tensor;
    char room_for_a_longer_one[4096];
  } padded{};
  padded.tensor.data = &padded;
  if (get_name(&padded.tensor) != static_cast<const char*>(padded.tensor.name) || get_data(&padded.tensor) != &padded) {
    return "its tensors have another layout";
  }
  const auto agrees = [&](const Type& known) {
    const char* name = type_name(known.theirs);
    return name != nullptr && std::string_view(name) == known.name && type_size(known.theirs) == known.step;
  };
  if (!std::ranges::all_of(types, agrees) || !agrees({type::i32, "i32", HEADWISE_INT32, 4, 4}))
    return "its types have changed";
  return "";
}

}  // namespace headwise::ggml
