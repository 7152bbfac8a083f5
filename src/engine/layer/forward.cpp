#include "engine/attention/run.h"
#include "engine/core/fail.h"
#include "engine/core/key_range.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"
#include "engine/layer/kv_cache.h"
#include "engine/layer/state.h"

namespace headwise {

MutableTensorView split_heads(const Tensor& tokens, Index heads) {
  const MutableTensorView& view = tokens.view();
  const Dims shape = joined(leading(view.shape, 1), {heads, view.shape[-1] / heads});
  return transposed(MutableTensorView(view.data, view.dtype, shape, contiguous_strides(shape)), -2, -3);
}

void rotate_queries_and_keys(const Problem& problem, const Rotary& rotary, const Tensor& q, const Tensor& k,
                             Index first_key, Rotation rotation, Team& team) {
  rotate(
      q.view(), problem.head_size, rotary, [&](Index entry) { return KeyRanges(problem, entry).position(0); }, rotation,
      team);
  rotate(k.view(), problem.head_size, rotary, [&](Index) { return first_key; }, rotation, team);
}

namespace {

void check_tokens(std::string_view name, const TensorView& tokens, Index width) {
  check_floating(name, tokens);
  if (tokens.shape.rank() < 2 || tokens.shape.rank() >= max_rank || tokens.shape[-1] != width) {
    fail(name, " has shape ", tokens.shape, "; expected [..., length, ", width, "], with fewer than ", max_rank,
         " dimensions");
  }
}

/// Where a call's keys and values come from.
struct Sources {
  /// Those to project now. They are empty when the cache already holds the context.
  TensorView context, value;
  Index cached = 0;
  bool crosses = false;

  [[nodiscard]] Index keys() const { return cached + context.shape[-2]; }
};

/// A filled cache serves the layer that filled it. One that was restored has no owner, and must fit the layer.
void check_owner(const KVCache::State& cache, const LayerSizes& sizes, DType type, std::uint64_t layer) {
  if (cache.owner == layer) return;
  const auto fits = [&](const Tensor& stored, Index size) {
    const MutableTensorView& view = stored.view();
    return view.dtype == cache.kind.value_or(type) && view.shape[-3] == sizes.kv_heads && view.shape[-1] == size;
  };
  if (cache.owner != KVCache::State::no_owner || !fits(cache.keys, sizes.key_dim) ||
      !fits(cache.values, sizes.value_dim)) {
    fail("cache was filled by another layer; each needs its own");
  }
}

/// Checks the inputs against the layer and its cache, which may be null.
Sources find_sources(const LayerSizes& sizes, DType type, std::uint64_t layer, const LayerInputs& inputs,
                     const KVCache::State* cache) {
  check_tokens("x", inputs.x, sizes.embed_dim);
  Sources sources{
      inputs.context.value_or(inputs.x), {}, cache != nullptr ? cache->length.load() : 0, inputs.context.has_value()};
  sources.value = inputs.value.value_or(sources.context);
  if (sources.cached > 0) check_owner(*cache, sizes, type, layer);
  if (sources.cached > 0 && cache->context) {
    const auto nothing = [&](Index width) {
      const Dims shape = joined(leading(cache->keys.view().shape, 3), {0, width});
      return TensorView(static_cast<const float*>(nullptr), shape);
    };
    return {nothing(sizes.context_dim), nothing(sizes.value_input_dim), sources.cached, true};
  }
  check_tokens(inputs.context ? "context" : "x, which stands in for the context,", sources.context, sizes.context_dim);
  check_tokens(inputs.value ? "value" : "the context, which stands in for value,", sources.value,
               sizes.value_input_dim);
  if (leading(sources.value.shape, 1) != leading(sources.context.shape, 1)) {
    fail("value has shape ", sources.value.shape, "; expected the batch and length of the context ",
         sources.context.shape);
  }
  if (sources.cached > 0 && inputs.context) fail("context was given, but cache holds the tokens of self-attention");
  if (sources.cached > 0 && leading(cache->keys.view().shape, 3) != leading(inputs.x.shape, 2)) {
    fail("x has shape ", inputs.x.shape, "; expected the batch that cache holds, ",
         leading(cache->keys.view().shape, 3));
  }
  return sources;
}

void check_batches(const TensorView& x, const TensorView& context) {
  for (int axis = -context.shape.rank(); axis < -2; ++axis) {
    if (-axis > x.shape.rank() || (context.shape[axis] != 1 && context.shape[axis] != x.shape[axis])) {
      fail("context has the batch ", leading(context.shape, 2), "; expected one that broadcasts to x's, ",
           leading(x.shape, 2));
    }
  }
}

/// Reusing a cross-attention cache with another context would give a wrong answer without a word.
std::optional<Fingerprints> checked_context(const LayerInputs& inputs, const KVCache::State& cache, Team& team) {
  const bool filled = cache.length > 0;
  if (!inputs.context) return filled ? cache.context : std::nullopt;
  check_floating("context", *inputs.context);
  Fingerprints hashes = fingerprints(*inputs.context, team);
  if (inputs.value) {
    check_floating("value", *inputs.value);
    const Fingerprints others = fingerprints(*inputs.value, team);
    hashes.resize(std::max(hashes.size(), others.size()));
    for (std::size_t entry = 0; entry < others.size(); ++entry) hashes[entry] += 3 * others[entry];
  }
  if (filled && cache.context != hashes) fail("context is not the one that filled cache; use a new cache for it");
  return hashes;
}

/// Holds the call's cache, if it has one.
std::unique_lock<KVCache::State> lock_cache(const LayerInputs& inputs) {
  if (inputs.cache == nullptr) return {};
  return std::unique_lock(KVCache::State::of(*inputs.cache));
}

Dims with_width(const TensorView& tokens, Index width) { return joined(leading(tokens.shape, 1), {width}); }

}  // namespace

Dims MultiHeadAttention::weights_shape(const LayerInputs& inputs) const {
  const std::unique_lock lock = lock_cache(inputs);
  const Index keys = find_sources(state_->sizes, config().dtype, state_->id, inputs, lock.mutex()).keys();
  return joined(leading(inputs.x.shape, 2), {state_->sizes.heads, inputs.x.shape[-2], keys});
}

void MultiHeadAttention::forward(const LayerInputs& inputs, const LayerOutputs& outputs, const Options& options,
                                 const Context& context) const {
  const LayerSizes& sizes = state_->sizes;
  const DType type = config().dtype;
  const std::unique_lock lock = lock_cache(inputs);
  KVCache::State* cache = lock.mutex();
  const Sources sources = find_sources(sizes, type, state_->id, inputs, cache);
  check_batches(inputs.x, sources.context);
  check_result("output", outputs.output, with_width(inputs.x, sizes.output_dim));
  if (cache != nullptr && outputs.tape != nullptr) fail("cache was given, but a call with a cache has no gradients");

  Team team(context);
  LayerTape::State pass{state_->id,
                        state_->snapshot(),
                        Tensor(type, with_width(inputs.x, sizes.heads * sizes.key_dim)),
                        Tensor(type, with_width(sources.context, sizes.kv_heads * sizes.key_dim)),
                        Tensor(type, with_width(sources.context, sizes.kv_heads * sizes.value_dim)),
                        Tensor(type, with_width(inputs.x, sizes.heads * sizes.value_dim)),
                        {}};
  const MutableTensorView q = split_heads(pass.q, sizes.heads);
  MutableTensorView k = split_heads(pass.k, sizes.kv_heads);
  MutableTensorView v = split_heads(pass.v, sizes.kv_heads);
  Options placed = options;
  std::optional<Fingerprints> crossed;
  if (cache != nullptr) {
    crossed = checked_context(inputs, *cache, team);
    k.shape[-2] = v.shape[-2] = sources.keys();
    cache->make_room(type, k.shape, v.shape, team);
    k = sliced(cache->keys.view(), -2, {0, sources.keys()});
    v = sliced(cache->values.view(), -2, {0, sources.keys()});
    if (!sources.crosses && !options.offset && !options.offsets) placed.offset = sources.cached;
  }
  const TensorView values = v;
  const Call call(q, k, &values, placed);
  if (config().rotary && !placed.offset && !placed.offsets && sources.keys() != inputs.x.shape[-2]) {
    fail("rotary positions need an offset when there are ", inputs.x.shape[-2], " queries and ", sources.keys(),
         " keys");
  }
  if (outputs.weights) check_result("weights", *outputs.weights, joined(call.lse_shape(), {sources.keys()}));

  pass.projections[Projection::query].forward(inputs.x, pass.q.view(), team);
  pass.projections[Projection::key].forward(sources.context, pass.k.view(), team);
  pass.projections[Projection::value].forward(sources.value, pass.v.view(), team);
  if (const auto& rotary = config().rotary) {
    rotate_queries_and_keys(call.problem(), *rotary, pass.q, pass.k, sources.cached, Rotation::forward, team);
  }
  if (cache != nullptr) {
    cpu::copy_to(sliced(k, -2, {sources.cached, sources.keys()}), split_heads(pass.k, sizes.kv_heads), team);
    cpu::copy_to(sliced(v, -2, {sources.cached, sources.keys()}), split_heads(pass.v, sizes.kv_heads), team);
  }
  Outputs attended{.output = split_heads(pass.attended, sizes.heads)};
  if (outputs.tape != nullptr) {
    pass.statistics = Tensor(type, call.statistics_shape());
    attended.statistics = pass.statistics.view();
  }
  run_forward(call, attended, context);
  if (outputs.weights) attention_weights(q, k, {.output = *outputs.weights}, placed, {}, context);
  if (outputs.on_values) outputs.on_values(v);
  if (outputs.on_heads) outputs.on_heads(q, k, placed, attended.output);
  pass.projections[Projection::output].forward(pass.attended.view(), outputs.output, team);

  // Last, so that a call that fails or is cancelled leaves them as they were.
  if (outputs.tape != nullptr) outputs.tape->state_ = std::make_shared<LayerTape::State>(std::move(pass));
  if (cache != nullptr) {
    cache->owner = state_->id;
    cache->context = std::move(crossed);
    cache->length = sources.keys();
  }
}

}  // namespace headwise
