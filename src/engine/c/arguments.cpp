#include "engine/c/arguments.h"

#include <algorithm>
#include <cstring>

#include "engine/core/fail.h"
#include "engine/core/formats.h"
#include "headwise/quantize.h"

namespace headwise::c {
namespace {

static_assert(HEADWISE_MAX_RANK == max_rank && HEADWISE_Q8_0 == static_cast<int>(DType::q8_0));
constexpr int type_count = HEADWISE_Q8_0 + std::size(formats);

template <class Struct>
constexpr std::size_t size_in_version_1 = sizeof(Struct);
template <>
constexpr std::size_t size_in_version_1<headwise_call> = offsetof(headwise_call, key_rows);

/// An earlier version's struct is filled up with zeros.
template <class Struct>
Struct checked(const Struct* given, std::string_view name) {
  constexpr std::size_t max_size = 4096;
  if (given == nullptr) fail(name, " is NULL");
  const auto* bytes = reinterpret_cast<const std::byte*>(given);
  const auto size = read<std::size_t>(bytes);
  if (size < size_in_version_1<Struct> || size > max_size || size % sizeof(std::size_t) != 0) {
    fail(name, " has the size ", size, "; expected its struct's sizeof, ", sizeof(Struct));
  }
  const std::size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](std::byte byte) { return byte != std::byte{0}; })) {
    fail(name, " sets a field from a later version of the C API than this library's, ", HEADWISE_C_API_VERSION);
  }
  Struct filled{};
  std::memcpy(&filled, bytes, known);
  return filled;
}

std::optional<MutableTensorView> view_if_any(const headwise_tensor* given, std::string_view name) {
  return given == nullptr ? std::nullopt : std::optional(to_view(given, name));
}

template <class Number>
std::optional<Number> number_if_any(const Number* given) {
  return given == nullptr ? std::nullopt : std::optional(*given);
}

Options to_options(const headwise_call& call) {
  return {.mask = view_if_any(call.mask, "mask"),
          .bias = view_if_any(call.bias, "bias"),
          .causal = call.causal != 0,
          .window = {number_if_any(call.window_left), number_if_any(call.window_right)},
          .offset = number_if_any(call.offset),
          .offsets = view_if_any(call.offsets, "offsets"),
          .key_lengths = view_if_any(call.key_lengths, "key_lengths"),
          .segments = view_if_any(call.segments, "segments"),
          .scale = number_if_any(call.scale),
          .softcap = call.softcap == 0 ? std::nullopt : std::optional(call.softcap),
          .alibi = view_if_any(call.alibi, "alibi"),
          .sinks = view_if_any(call.sinks, "sinks"),
          .dropout = call.dropout,
          .seed = number_if_any(call.seed)};
}

}  // namespace

MutableTensorView to_view(const headwise_tensor* given, std::string_view name) {
  const headwise_tensor tensor = checked(given, name);
  if (tensor.type < 0 || tensor.type >= type_count) fail<InvalidType>(name, " has the unknown type ", tensor.type);
  if (tensor.rank < 0 || tensor.rank > max_rank) fail(name, " has rank ", tensor.rank, "; expected 0 to ", max_rank);
  if (tensor.rank > 0 && tensor.shape == nullptr) fail(name, " has rank ", tensor.rank, ", but its shape is NULL");
  MutableTensorView view(tensor.data, static_cast<DType>(tensor.type), {}, {});
  for (int axis = 0; axis < tensor.rank; ++axis) {
    view.shape.push_back(tensor.shape[axis]);
    if (tensor.strides != nullptr) view.strides.push_back(tensor.strides[axis]);
  }
  try {
    const Dims contiguous =
        is_quantized(view.dtype) ? quantized_strides(view.dtype, view.shape) : contiguous_strides(view.shape);
    if (tensor.strides == nullptr) view.strides = contiguous;
  } catch (const InvalidArgument& error) {
    fail(name, ": ", error.what());
  }
  return view;
}

Inputs to_inputs(const headwise_call* given) {
  const headwise_call call = checked(given, "call");
  Inputs inputs{to_view(call.q, "q"),
                to_view(call.k, "k"),
                view_if_any(call.v, "v"),
                {},
                to_options(call),
                {},
                view_if_any(call.key_rows, "key_rows")};
  if (inputs.key_rows && (!inputs.v || call.query_starts != nullptr)) {
    fail("key_rows is set, but ", inputs.v ? "so is query_starts; use a block_table there" : "v is NULL");
  }
  if (call.query_starts != nullptr) {
    if (!inputs.v) fail("v is NULL, but a call with query_starts has no weights");
    inputs.sequences = {to_view(call.query_starts, "query_starts"), view_if_any(call.key_starts, "key_starts"),
                        view_if_any(call.block_table, "block_table")};
  } else if (call.key_starts != nullptr || call.block_table != nullptr) {
    fail(call.key_starts != nullptr ? "key_starts" : "block_table", " is set, but query_starts is NULL");
  }
  if (call.row_count < 0 || (call.rows == nullptr && call.row_count > 0)) {
    fail("row_count is ", call.row_count, "; expected the number of entries in rows");
  }
  if (call.rows != nullptr) {
    if (inputs.v) fail("rows is set, but only the weights have rows; leave v NULL for them");
    inputs.rows.emplace(call.rows, static_cast<std::size_t>(call.row_count));
  }
  return inputs;
}

Outputs to_outputs(const headwise_outputs* given) {
  const headwise_outputs outputs = checked(given, "outputs");
  return {to_view(outputs.output, "output"), view_if_any(outputs.lse, "lse"),
          view_if_any(outputs.statistics, "statistics")};
}

Upstream to_upstream(const headwise_upstream* given) {
  const headwise_upstream upstream = checked(given, "upstream");
  return {to_view(upstream.output, "output"), to_view(upstream.statistics, "statistics"),
          to_view(upstream.output_gradient, "output_gradient"), view_if_any(upstream.lse_gradient, "lse_gradient")};
}

Gradients to_gradients(const headwise_gradients* given) {
  const headwise_gradients gradients = checked(given, "gradients");
  return {view_if_any(gradients.q, "the gradient of q"), view_if_any(gradients.k, "the gradient of k"),
          view_if_any(gradients.v, "the gradient of v"), view_if_any(gradients.bias, "the gradient of bias"),
          view_if_any(gradients.sinks, "the gradient of sinks")};
}

LentThreads::LentThreads(const headwise_context* given) {
  if (given == nullptr) return;
  given_ = checked(given, "context");
  const int min_threads = given_.run != nullptr ? 1 : 0;
  if (given_.threads < min_threads || given_.threads > max_threads) {
    fail("the context's threads is ", given_.threads, "; expected ", min_threads, " to ", max_threads);
  }
  context_.threads = static_cast<int>(given_.threads);
  if (given_.run != nullptr) context_.executor = this;
  if (given_.should_stop != nullptr) context_.interrupted = [this] { return given_.should_stop(given_.user) != 0; };
}

}  // namespace headwise::c
