// What the layer's forward and backward passes share.
#pragma once

#include <array>
#include <mutex>

#include "engine/core/problem.h"
#include "engine/layer/linear.h"
#include "engine/layer/rotary.h"

namespace headwise {

/// A checked LayerConfig, with nothing left absent.
struct LayerSizes {
  Index embed_dim, heads, kv_heads, key_dim, value_dim, context_dim, value_input_dim, output_dim;

  explicit LayerSizes(const LayerConfig& config);

  [[nodiscard]] LayerConfig filled(LayerConfig config) const;
  [[nodiscard]] Dims weight_shape(Projection projection) const;
};

struct Projections {
  std::array<Linear, 4> all;

  [[nodiscard]] Linear& operator[](Projection which) { return all.at(static_cast<std::size_t>(which)); }
  [[nodiscard]] const Linear& operator[](Projection which) const { return all.at(static_cast<std::size_t>(which)); }
};

/// Sees [..., length, heads × size] as [..., heads, length, size].
[[nodiscard]] MutableTensorView split_heads(const Tensor& tokens, Index heads);

/// Turns the queries by the problem's offsets and the keys from `first_key` on.
void rotate_queries_and_keys(const Problem& problem, const Rotary& rotary, const Tensor& q, const Tensor& k,
                             Index first_key, Rotation rotation, Team& team);

struct MultiHeadAttention::State {
  LayerSizes sizes;
  LayerConfig config;
  /// Tells layers apart, for the caches and tapes that they fill.
  std::uint64_t id;
  mutable std::mutex mutex = {};
  Projections projections = {};

  [[nodiscard]] Projections snapshot() const {
    const std::scoped_lock lock(mutex);
    return projections;
  }
};

struct LayerTape::State {
  std::uint64_t owner = 0;
  Projections projections;
  /// [..., length, heads × size]; q and k are after the rotation.
  Tensor q, k, v, attended;
  Tensor statistics;
};

}  // namespace headwise
