#include "host.h"

#include <string_view>
#include <type_traits>

#include "../library.h"

namespace headwise::ggml {
namespace {

Host found_host;

#define HEADWISE_FIND(function) library.find<decltype(function)>(#function)

/// Zeros, with room after them in case the host's struct is longer.
template <class Struct>
struct Padded {
  Struct value{};
  char room[4096] = {};
};

/// Structs change between builds of one version too. These accessors read the last fields that this back end uses, so
/// they find them only if all before are as long as the headers had them.
bool has_our_layouts(Library& library) {
  const auto name_of = HEADWISE_FIND(ggml_get_name);
  const auto device_of = HEADWISE_FIND(ggml_backend_get_device);
  const auto registry_of = HEADWISE_FIND(ggml_backend_dev_backend_reg);
  if (!library.is_complete()) return false;
  const Padded<ggml_tensor> tensor;
  Padded<ggml_backend_reg> registry;
  Padded<ggml_backend_device> device;
  Padded<ggml_backend> backend;
  device.value.reg = &registry.value;
  backend.value.device = &device.value;
  return name_of(&tensor.value) == static_cast<const char*>(tensor.value.name) &&
         device_of(&backend.value) == &device.value && registry_of(&device.value) == &registry.value;
}

/// A new operation renumbers those after it.
bool has_our_numbers(Library& library) {
  const auto name_of = HEADWISE_FIND(ggml_op_name);
  return library.is_complete() && std::string_view(name_of(GGML_OP_FLASH_ATTN_EXT)) == "FLASH_ATTN_EXT" &&
         std::string_view(name_of(GGML_OP_TRANSPOSE)) == "TRANSPOSE";
}

}  // namespace

const Host& host() { return found_host; }

std::string find_host(const void* caller) {
  const std::string remedy =
      ". Run `headwise llama build --source TREE` on the llama.cpp that this program was built from";
  Library library(caller);
  const auto version_of = HEADWISE_FIND(ggml_version);
  if (version_of == nullptr) {
    return "this program's ggml is linked statically, or is from before July 2025. Build a newer llama.cpp with "
           "-DBUILD_SHARED_LIBS=ON";
  }
  const std::string version = version_of();
  if (version.substr(0, version.find('-')) != HEADWISE_GGML_VERSION) {
    return "it was built for ggml " HEADWISE_GGML_VERSION ", and this program has " + version + remedy;
  }
  Host host{HEADWISE_FIND(ggml_graph_n_nodes), HEADWISE_FIND(ggml_graph_node),
            HEADWISE_FIND(ggml_backend_cpu_buffer_type), HEADWISE_FIND(ggml_backend_buft_is_host)};
  const auto device_by_type = HEADWISE_FIND(ggml_backend_dev_by_type);
  if (!has_our_layouts(library) || !has_our_numbers(library)) {
    return "it was built for another revision of ggml " + version + " than this program's" + remedy;
  }
  // GCC's and LLVM's runtimes both have this entry.
  if (ggml_backend_dev_t cpu = device_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
    host.parallel = Library(reinterpret_cast<const void*>(cpu->iface.init_backend))
                        .find<std::remove_pointer_t<decltype(host.parallel)>>("GOMP_parallel");
  }
  // It is loaded again for each `enable`, perhaps while other threads compute.
  if (found_host.graph_node == nullptr) found_host = host;
  return "";
}

}  // namespace headwise::ggml
