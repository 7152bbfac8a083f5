// A ggml device of the accelerator type. It works on the CPU's own buffers, and takes FLASH_ATTN_EXT alone.
#include <algorithm>
#include <atomic>
#include <new>
#include <string_view>

#include "../operation.h"
#include "../report.h"
#include "host.h"

namespace headwise::ggml {
namespace {

constexpr const char* name = "Headwise";
constexpr int max_threads = 1024;

std::atomic<bool> was_offered_attention = false;

/// What one context of the host has set.
struct Stream {
  ggml_backend backend{};
  int threads = GGML_DEFAULT_N_THREADS;
  ggml_abort_callback should_abort = nullptr;
  void* abort_data = nullptr;
  bool is_new = true;
  std::uint64_t graphs = 0;

  [[nodiscard]] bool is_aborted() const { return should_abort != nullptr && should_abort(abort_data); }
};

Stream& stream_of(ggml_backend_t backend) { return *static_cast<Stream*>(backend->context); }

/// While llama.cpp makes a context, it schedules trial graphs, and turns fused attention and `kv_rows` off if they went
/// to another device than their layer's. So those are left to the CPU. They come after it has set the abort callback,
/// and before it first synchronizes.
thread_local const Stream* probing = nullptr;

void end_probe(ggml_backend_t backend) {
  stream_of(backend).is_new = false;
  if (probing == backend->context) probing = nullptr;
}

void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void* data) {
  Stream& stream = stream_of(backend);
  stream.should_abort = callback;
  stream.abort_data = data;
  if (stream.is_new) probing = &stream;
}

/// llama.cpp calls this before each graph.
void set_threads(ggml_backend_t backend, int threads) {
  end_probe(backend);
  Stream& stream = stream_of(backend);
  stream.threads = std::clamp(threads, 1, max_threads);
  if (++stream.graphs == 2 && !was_offered_attention) {
    say("idle: ", "fused attention is off (-fa on, or flash_attn=True), or the model has none on the CPU");
  }
}

/// A smaller team would make OpenMP end its other threads, and start them again for the next operation.
void run_on_host(void* user, std::int32_t workers, headwise_work work, void* argument) {
  struct Job {
    std::atomic<std::int32_t> places;
    headwise_work work;
    void* argument;
  } job{workers, work, argument};
  const auto join = [](void* erased) {
    auto& own = *static_cast<Job*>(erased);
    if (own.places-- > 0) own.work(own.argument);
  };
  host().parallel(join, &job, static_cast<const Stream*>(user)->threads, 0);
}

/// An older ggml computes every node.
template <class Flags = ggml_tensor_flag>
bool is_wanted(const ggml_tensor& node) {
  if constexpr (requires { Flags::GGML_TENSOR_FLAG_COMPUTE; })
    return (node.flags & Flags::GGML_TENSOR_FLAG_COMPUTE) != 0;
  return true;
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) try {
  end_probe(backend);
  Stream& stream = stream_of(backend);
  const auto should_stop = [](void* user) {
    return static_cast<std::int32_t>(static_cast<Stream*>(user)->is_aborted());
  };
  const headwise_context context{sizeof context, stream.threads, host().parallel != nullptr ? run_on_host : nullptr,
                                 should_stop, &stream};
  for (int index = 0; index < host().graph_n_nodes(graph); ++index) {
    const ggml_tensor& node = *host().graph_node(graph, index);
    if (node.op != GGML_OP_FLASH_ATTN_EXT || !is_wanted(node)) continue;
    if (stream.is_aborted()) return GGML_STATUS_ABORTED;
    if (const char* why = unsupported_reason(node)) {
      say("cannot compute attention with ", why);
      return GGML_STATUS_FAILED;
    }
    const headwise_status status = attend(node, context);
    if (status == HEADWISE_CANCELLED) return GGML_STATUS_ABORTED;
    if (status != HEADWISE_OK) {
      say("attention failed: ", headwise_error_message());
      return status == HEADWISE_OUT_OF_MEMORY ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
    }
    count_call();
  }
  return GGML_STATUS_SUCCESS;
} catch (const std::bad_alloc&) {
  return GGML_STATUS_ALLOC_FAILED;
}

bool supports(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  constexpr ggml_op views[] = {GGML_OP_NONE, GGML_OP_RESHAPE, GGML_OP_VIEW, GGML_OP_PERMUTE, GGML_OP_TRANSPOSE};
  if (node->op != GGML_OP_FLASH_ATTN_EXT) return std::ranges::find(views, node->op) != std::end(views);
  if (probing != nullptr) return false;
  was_offered_attention = true;
  const char* why = unsupported_reason(*node);
  if (why != nullptr) say("ggml keeps attention with ", why);
  return why == nullptr;
}

ggml_backend_t start_stream(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid = {0x48, 0x65, 0x61, 0x64, 0x77, 0x69, 0x73, 0x65,
                           0x9d, 0x31, 0x5c, 0xe2, 0x07, 0xb4, 0x6a, 0xf8};
  auto* stream = new (std::nothrow) Stream;
  if (stream == nullptr) return nullptr;
  ggml_backend& backend = stream->backend;
  backend.guid = &guid;
  backend.device = device;
  backend.context = stream;
  backend.iface.get_name = [](ggml_backend_t) { return name; };
  backend.iface.free = [](ggml_backend_t ended) {
    end_probe(ended);
    delete &stream_of(ended);
  };
  backend.iface.synchronize = end_probe;
  backend.iface.graph_compute = compute;
  return &backend;
}

ggml_backend_device make_device(ggml_backend_reg_t registry) {
  ggml_backend_device device{};
  device.reg = registry;
  device.iface.get_name = [](ggml_backend_dev_t) { return name; };
  device.iface.get_description = [](ggml_backend_dev_t) { return "Headwise's attention on the CPU"; };
  device.iface.get_memory = [](ggml_backend_dev_t, std::size_t* free, std::size_t* total) { *free = *total = 0; };
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  device.iface.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
    properties->name = name;
    properties->description = self->iface.get_description(self);
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    // llama.cpp pipelines over several GPUs only if every device but the CPU has these. A graph is done when `compute`
    // returns, and ggml's scheduler synchronizes a device that gives it no event.
    properties->caps.async = properties->caps.events = true;
  };
  device.iface.init_backend = start_stream;
  device.iface.get_buffer_type = [](ggml_backend_dev_t) { return host().cpu_buffer_type(); };
  device.iface.supports_op = supports;
  device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return host().buft_is_host(type);
  };
  return device;
}

ggml_backend_reg make_registry() {
  ggml_backend_reg registry{};
  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return name; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t self, std::size_t) {
    static ggml_backend_device device = make_device(self);
    return &device;
  };
  registry.iface.get_proc_address = [](ggml_backend_reg_t, const char* wanted) -> void* {
    if (wanted == std::string_view("ggml_backend_set_n_threads")) return reinterpret_cast<void*>(set_threads);
    if (wanted == std::string_view("ggml_backend_set_abort_callback"))
      return reinterpret_cast<void*>(set_abort_callback);
    return nullptr;
  };
  return registry;
}

}  // namespace
}  // namespace headwise::ggml

/// What ggml's loader calls. Null makes it go on without this back end.
extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  using namespace headwise::ggml;
  if (const std::string why = find_host(__builtin_return_address(0)); !why.empty()) {
    say("the back end is not in use: ", why);
    return nullptr;
  }
  static ggml_backend_reg registry = make_registry();
  return &registry;
}
