// The CUDA library is loaded when it is first wanted, so one extension serves with it and without it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <bit>

#include "arguments.h"
#include "engine/core/fail.h"
#include "engine/cuda/library.h"
#include "engine/platform/platform.h"
#include "threads.h"

namespace headwise::python {
namespace {

using namespace nb::literals;

const cuda::Library* loaded = nullptr;

const cuda::Library& library() {
  if (loaded == nullptr) throw std::runtime_error("the CUDA library has not been loaded");
  return *loaded;
}

/// Returns whether it is the host emulation.
bool load(const std::string& path) {
  void* entry = platform::find_in_library(path, "headwise_cuda_library");
  const cuda::Library* found = reinterpret_cast<decltype(&headwise_cuda_library)>(entry)();
  if (found->version != cuda::interface_version)
    throw std::runtime_error(path + " is from another version of Headwise");
  loaded = found;
  return found->is_emulated;
}

/// Like Call, on PyTorch tensors of one GPU.
class DeviceCall {
 public:
  DeviceCall(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options, nb::handle rows, nb::handle seed,
             const Block& block)
      : arguments_(q.attr("device")),
        call_(arguments_.call(q, k, v, arguments_.options(options), integers(rows, "rows", 1), block)) {
    if (const Rows number = integers(seed, "seed", 0)) seed_ = number->data();
  }

  [[nodiscard]] nb::tuple output_shape() const { return to_tuple(call_.output_shape()); }

  void forward(nb::handle output, nb::handle lse, nb::handle statistics, const nb::tuple& queue) {
    const ForwardResults results = call_.checked(arguments_.outputs(output, lse, statistics));
    run(queue, [&](const cuda::Launch& launch, cuda::Mode mode) {
      return library().forward(call_.problem(), results, launch, mode);
    });
    ++(call_.problem().v ? call_counts.forward : call_counts.weights);
  }

  void backward(const nb::tuple& upstream, const nb::tuple& wanted, const nb::tuple& queue) {
    const BackwardInputs inputs =
        call_.checked(arguments_.upstream(upstream[0], upstream[1], upstream[2], upstream[3]));
    const Gradients gradients = arguments_.gradients(wanted);
    call_.check(gradients);
    run(queue, [&](const cuda::Launch& launch, cuda::Mode mode) {
      return library().backward(call_.problem(), inputs, gradients, launch, mode);
    });
    ++call_counts.backward;
  }

 private:
  /// An int64 tensor on the device, or None. The span holds a device address, and must not be read here.
  Rows integers(nb::handle tensor, const char* name, int rank) {
    if (tensor.is_none()) return {};
    const TensorView view = arguments_.input(tensor, name);
    const Index count = element_count(view.shape);
    if (view.dtype != DType::int64 || view.shape.rank() != rank || (count > 1 && view.strides[0] != 1)) {
      fail<InvalidType>(name, " is ", view.dtype, view.shape, "; expected contiguous int64 of ", rank, " dimensions");
    }
    return std::span(static_cast<const Index*>(view.data), count);
  }

  /// `queue` is the device's index, its stream, whether to be deterministic, and a function that allocates int64s.
  template <class Pass>
  void run(const nb::tuple& queue, const Pass& pass) {
    cuda::Launch launch{.stream = std::bit_cast<void*>(nb::cast<std::uintptr_t>(queue[1])),
                        .device = nb::cast<int>(queue[0]),
                        .seed = seed_,
                        .deterministic = nb::cast<bool>(queue[2])};
    if (const std::size_t bytes = pass(launch, cuda::Mode::measure)) {
      const MutableTensorView words = arguments_.result(queue[3](bytes / sizeof(Index)), "the workspace");
      launch.workspace = {static_cast<std::byte*>(words.data), element_count(words.shape) * sizeof(Index)};
    }
    const GilChange released(GilChange::release);
    pass(launch, cuda::Mode::run);
  }

  Arguments arguments_;
  Call call_;
  const Index* seed_ = nullptr;
};

}  // namespace

void bind_cuda(nb::module_& module) {
  module.def("load_cuda", load);
  module.def("cuda_unsupported_reason", [](int device) -> std::optional<std::string> {
    const char* reason = library().unsupported_reason(device);
    return reason != nullptr ? std::optional<std::string>(reason) : std::nullopt;
  });
  nb::class_<DeviceCall>(module, "DeviceCall")
      .def(nb::init<nb::handle, nb::handle, nb::handle, const nb::tuple&, nb::handle, nb::handle, const Block&>(),
           "q"_a, "k"_a, "v"_a.none(), "options"_a, "rows"_a.none(), "seed"_a.none(), "block"_a)
      .def_prop_ro("output_shape", &DeviceCall::output_shape)
      .def("forward", &DeviceCall::forward, "output"_a, "lse"_a.none(), "statistics"_a.none(), "queue"_a)
      .def("backward", &DeviceCall::backward);
}

}  // namespace headwise::python
