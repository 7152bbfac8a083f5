#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "arguments.h"
#include "engine/core/buffer.h"
#include "engine/core/fail.h"
#include "engine/core/integer.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"
#include "engine/layer/kv_cache.h"
#include "headwise/multi_head_attention.h"
#include "headwise/quantize.h"
#include "threads.h"

namespace headwise::python {
namespace {

using namespace nb::literals;

constexpr std::array projection_names{"query", "key", "value", "output"};

Projection projection_at(std::size_t index) {
  if (index >= projection_names.size()) fail("there is no projection ", index);
  return static_cast<Projection>(index);
}

LayerConfig to_config(const nb::dict& fields) {
  const auto size = [&](const char* name) { return nb::cast<std::optional<Index>>(fields[name]); };
  LayerConfig config{.embed_dim = nb::cast<Index>(fields["embed_dim"]),
                     .num_heads = nb::cast<Index>(fields["num_heads"]),
                     .key_dim = size("key_dim"),
                     .value_dim = size("value_dim"),
                     .kv_heads = size("kv_heads"),
                     .context_dim = size("context_dim"),
                     .value_input_dim = size("value_input_dim"),
                     .output_dim = size("output_dim"),
                     .use_bias = nb::cast<bool>(fields["use_bias"]),
                     .dtype = nb::cast<bool>(fields["float64"]) ? DType::float64 : DType::float32};
  if (nb::cast<bool>(fields["rotary"])) {
    config.rotary = {nb::cast<bool>(fields["adjacent"]) ? RotaryPairing::adjacent : RotaryPairing::halves,
                     size("rotary_dim"), nb::cast<double>(fields["rotary_base"])};
  }
  return config;
}

/// `inputs` is (x, context, value).
LayerInputs to_inputs(Arguments& arguments, const nb::tuple& inputs, KVCache* cache) {
  if (inputs.size() != 3) fail<InvalidType>("expected x, context and value");
  return {arguments.input(inputs[0], "x"), arguments.optional_input(inputs[1], "context"),
          arguments.optional_input(inputs[2], "value"), cache};
}

/// `observer(q, k, v, outputs, offset)` returns the outputs to go on with.
void show_heads(nb::handle observer, const TensorView& v, const TensorView& q, const TensorView& k,
                const Options& options, const MutableTensorView& heads) {
  const Context context{.threads = 1};
  Team team(context);
  const auto copy_of = [&](const TensorView& view) {
    const auto* tensor = new Tensor(view.dtype, view.shape);
    const nb::capsule owner(tensor, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
    cpu::copy_to(tensor->view(), view, team);
    const std::vector<std::size_t> sizes(view.shape.begin(), view.shape.end());
    const auto type = view.dtype == DType::float64 ? nb::dtype<double>() : nb::dtype<float>();
    return nb::ndarray<nb::numpy>(tensor->data(), sizes.size(), sizes.data(), owner, nullptr, type).cast();
  };
  run_in_python([&] {
    const nb::object changed = observer(copy_of(q), copy_of(k), copy_of(v), copy_of(heads), options.offset);
    Arguments arguments;
    cpu::copy_to(heads, arguments.input(changed, "the heads"), team);
  });
}

void forward(const MultiHeadAttention& layer, const nb::tuple& given, KVCache* cache, const nb::tuple& options,
             nb::handle output, nb::handle weights, LayerTape* tape, nb::handle observer) {
  Arguments arguments;
  const LayerInputs inputs = to_inputs(arguments, given, cache);
  const AllOptions checked = arguments.options(options);
  LayerOutputs outputs{arguments.result(output, "output"), arguments.optional_result(weights, "weights"), tape};
  TensorView values;
  if (!observer.is_none()) {
    outputs.on_values = [&](const TensorView& v) { values = v; };
    outputs.on_heads = std::bind_front(show_heads, observer, std::cref(values));
  }
  run_released(arguments.has_torch_tensors(),
               [&](const Context& context) { layer.forward(inputs, outputs, checked, context); });
  ++call_counts.forward;
  if (outputs.weights) ++call_counts.weights;
}

/// `wanted` maps the names of inputs, parameters and options to the arrays that get their gradients.
void backward(const MultiHeadAttention& layer, const nb::tuple& given, const LayerTape& tape, const nb::tuple& options,
              nb::handle output_gradient, const nb::dict& wanted) {
  Arguments arguments;
  const LayerInputs inputs = to_inputs(arguments, given, nullptr);
  const AllOptions checked = arguments.options(options);
  const TensorView upstream = arguments.input(output_gradient, "output_gradient");
  const auto gradient = [&](const std::string& name) {
    return arguments.optional_result(wanted.attr("get")(name.c_str()), name);
  };
  LayerGradients gradients{.x = gradient("x"),
                           .context = gradient("context"),
                           .value = gradient("value"),
                           .bias = gradient("bias"),
                           .sinks = gradient("sinks")};
  for (std::size_t index = 0; index < projection_names.size(); ++index) {
    gradients.weights.at(index) = gradient(projection_names.at(index) + std::string("_weight"));
    gradients.biases.at(index) = gradient(projection_names.at(index) + std::string("_bias"));
  }
  run_released(arguments.has_torch_tensors(),
               [&](const Context& context) { layer.backward(inputs, tape, upstream, gradients, checked, context); });
  ++call_counts.backward;
}

/// Binds a method that takes a projection and one array.
template <auto Method, bool Writes>
void with_parameter(MultiHeadAttention& layer, std::size_t index, nb::handle array) {
  Arguments arguments;
  const MutableTensorView view = arguments.view(array, "a parameter", Writes);
  run_released(arguments.has_torch_tensors(),
               [&](const Context& context) { (layer.*Method)(projection_at(index), view, context); });
}

/// The first `length` tokens as (shape, bytes). The spare room is left out, since it may hold anything.
nb::tuple saved_tokens(const Tensor& stored, Index length) {
  const TensorView tokens = sliced(stored.view(), -2, {0, length});
  const Tensor compact(tokens.dtype, tokens.shape);
  const Context context{.threads = 1};
  Team team(context);
  cpu::copy_to(compact.view(), tokens, team);
  return nb::make_tuple(to_tuple(tokens.shape), nb::bytes(compact.data(), static_cast<std::size_t>(compact.bytes())));
}

Tensor restored_tokens(nb::handle saved, DType type) {
  Dims shape;
  for (const Index size : nb::cast<std::vector<Index>>(saved[0])) shape.push_back(size);
  const auto bytes = nb::cast<nb::bytes>(saved[1]);
  const auto count = static_cast<Index>(bytes.size());
  // No type takes less than half a byte for a number. That is checked first, so that the product cannot overflow.
  if (shape.rank() < 3 || element_count(shape) / 2 > count ||
      count != (is_quantized(type) ? quantized_bytes(type, shape) : element_count(shape) * size_of(type))) {
    fail("the saved cache is damaged: it has ", count, " bytes for the shape ", shape);
  }
  Tensor tokens(type, shape);
  std::memcpy(tokens.data(), bytes.data(), bytes.size());
  return tokens;
}

/// Pickles hold this dictionary, so its keys must keep their meaning.
nb::dict save_cache(KVCache& cache) {
  KVCache::State& state = KVCache::State::of(cache);
  const std::scoped_lock lock(state);
  nb::dict saved;
  saved["reserved"] = state.reserved;
  if (state.length == 0) return saved;
  saved["float64"] = state.keys.view().dtype == DType::float64;
  saved["keys"] = saved_tokens(state.keys, state.length);
  saved["values"] = saved_tokens(state.values, state.length);
  saved["context"] = state.context;
  return saved;
}

/// Fills a new cache, of the saved one's kind. It has no owner until a layer uses it.
void restore_cache(KVCache& cache, const nb::dict& saved) {
  if (saved.contains("keys")) {
    KVCache::State& state = KVCache::State::of(cache);
    const std::scoped_lock lock(state);
    const DType type = state.kind.value_or(nb::cast<bool>(saved["float64"]) ? DType::float64 : DType::float32);
    Tensor keys = restored_tokens(saved["keys"], type);
    Tensor values = restored_tokens(saved["values"], type);
    auto context = nb::cast<std::optional<Fingerprints>>(saved["context"]);
    const Dims shape = keys.view().shape;
    if (leading(shape, 1) != leading(values.view().shape, 1) ||
        (context && std::ssize(*context) != (shape.rank() > 3 ? shape[0] : 1))) {
      fail("the saved cache is damaged: its keys, values and context do not fit each other");
    }
    state.keys = std::move(keys);
    state.values = std::move(values);
    state.context = std::move(context);
    state.owner = KVCache::State::no_owner;
    state.length = shape[-2];
  }
  cache.reserve(nb::cast<Index>(saved["reserved"]));
}

void disown_cache(KVCache& cache) {
  KVCache::State& state = KVCache::State::of(cache);
  const std::scoped_lock lock(state);
  state.owner = KVCache::State::no_owner;
}

}  // namespace

void bind_layer(nb::module_& module) {
  using Layer = MultiHeadAttention;
  nb::class_<KVCache>(module, "KVCache")
      .def(nb::init())
      .def(nb::init<const KVCache&>())
      .def("__init__", [](KVCache* self, const nb::str& kind) { new (self) KVCache(to_kind(kind)); })
      .def("length", &KVCache::length)
      .def("reserve", &KVCache::reserve)
      .def("reorder",
           [](KVCache& cache, const std::vector<Index>& entries) {
             run_released(false, [&](const Context& context) { cache.reorder(entries, context); });
           })
      .def("save", save_cache)
      .def("restore", restore_cache)
      .def("disown", disown_cache)
      .def("truncate", &KVCache::truncate);
  nb::class_<LayerTape>(module, "LayerTape").def(nb::init());
  nb::class_<Layer>(module, "Layer")
      .def("__init__",
           [](Layer* self, const nb::dict& fields, Index seed) {
             const LayerConfig config = to_config(fields);
             run_released(false, [&](const Context& context) {
               new (self) Layer(config, static_cast<std::uint64_t>(seed), context);
             });
           })
      .def("weight_shape",
           [](const Layer& layer, std::size_t index) { return to_tuple(layer.weight_shape(projection_at(index))); })
      .def("set_weight", with_parameter<&Layer::set_weight, false>)
      .def("set_bias", with_parameter<&Layer::set_bias, false>)
      .def("read_weight", with_parameter<&Layer::read_weight, true>)
      .def("read_bias", with_parameter<&Layer::read_bias, true>)
      .def(
          "weights_shape",
          [](const Layer& layer, const nb::tuple& inputs, KVCache* cache) {
            Arguments arguments;
            return to_tuple(layer.weights_shape(to_inputs(arguments, inputs, cache)));
          },
          "inputs"_a, "cache"_a.none())
      .def("forward", forward, "inputs"_a, "cache"_a.none(), "options"_a, "output"_a, "weights"_a.none(),
           "tape"_a.none(), "observer"_a.none())
      .def("backward", backward);
}

}  // namespace headwise::python
