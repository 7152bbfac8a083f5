#include "engine/layer/state.h"

#include <cmath>

#include "engine/core/fail.h"

namespace headwise {
namespace {

Index checked(std::string_view name, Index size, Index limit = max_layer_width) {
  if (size < 1 || size > limit) fail(name, " is ", size, "; expected 1 to ", limit);
  return size;
}

Index default_key_dim(Index embed_dim, Index heads) {
  if (embed_dim % heads != 0) {
    fail("num_heads is ", heads, "; expected a divisor of embed_dim ", embed_dim, ", or else a key_dim");
  }
  return embed_dim / heads;
}

}  // namespace

LayerSizes::LayerSizes(const LayerConfig& config)
    : embed_dim(checked("embed_dim", config.embed_dim)),
      heads(checked("num_heads", config.num_heads)),
      kv_heads(checked("kv_heads", config.kv_heads.value_or(heads))),
      key_dim(checked("key_dim", config.key_dim ? *config.key_dim : default_key_dim(embed_dim, heads), max_head_size)),
      value_dim(checked("value_dim", config.value_dim.value_or(key_dim), max_head_size)),
      context_dim(checked("context_dim", config.context_dim.value_or(embed_dim))),
      value_input_dim(checked("value_input_dim", config.value_input_dim.value_or(context_dim))),
      output_dim(checked("output_dim", config.output_dim.value_or(embed_dim))) {
  if (heads % kv_heads != 0) fail("kv_heads is ", kv_heads, "; expected a divisor of num_heads ", heads);
  checked("num_heads × head size", heads * larger(key_dim, value_dim));
  if (config.dtype != DType::float32 && config.dtype != DType::float64) {
    fail<InvalidType>("dtype is ", config.dtype, "; expected float32 or float64");
  }
  if (!config.rotary) return;
  const Index width = config.rotary->width.value_or(key_dim);
  if (width < 2 || width > key_dim || width % 2 != 0) {
    fail("the rotary width is ", width, "; expected an even number from 2 to key_dim ", key_dim);
  }
  if (!(config.rotary->base > 0) || std::isinf(config.rotary->base)) {
    fail("the rotary base is ", config.rotary->base, "; expected a positive, finite number");
  }
}

LayerConfig LayerSizes::filled(LayerConfig config) const {
  config.key_dim = key_dim;
  config.value_dim = value_dim;
  config.kv_heads = kv_heads;
  config.context_dim = context_dim;
  config.value_input_dim = value_input_dim;
  config.output_dim = output_dim;
  if (config.rotary) config.rotary->width = config.rotary->width.value_or(key_dim);
  return config;
}

Dims LayerSizes::weight_shape(Projection projection) const {
  switch (projection) {
    case Projection::query:
      return {embed_dim, heads * key_dim};
    case Projection::key:
      return {context_dim, kv_heads * key_dim};
    case Projection::value:
      return {value_input_dim, kv_heads * value_dim};
    default:
      return {heads * value_dim, output_dim};
  }
}

}  // namespace headwise
