// What the layer's forward and backward passes share.
#pragma once

#include <array>
#include <mutex>

#include "core/problem.h"
#include "nn/layer_sizes.h"
#include "nn/linear.h"
#include "nn/rotary.h"

namespace headwise {

namespace nn {

struct Projections {
  std::array<Linear, 4> all;

  [[nodiscard]] Linear& operator[](Projection which) { return all.at(static_cast<std::size_t>(which)); }
  [[nodiscard]] const Linear& operator[](Projection which) const { return all.at(static_cast<std::size_t>(which)); }
};

/// Sees [..., length, heads × size] as [..., heads, length, size].
[[nodiscard]] MutableTensorView split_heads(const Tensor& tokens, Index heads);

/// Turns the queries by the problem's offsets and the keys from `first_key` on.
void rotate_queries_and_keys(const Problem& problem, const Rotary& rotary, const Tensor& q, const Tensor& k,
                             Index first_key, Turn turn, Team& team);

}  // namespace nn

struct MultiHeadAttention::State {
  nn::LayerSizes sizes;
  LayerConfig config;
  /// Tells layers apart, for the caches and tapes that they fill.
  std::uint64_t id;
  mutable std::mutex mutex = {};
  nn::Projections projections = {};

  [[nodiscard]] nn::Projections snapshot() const {
    const std::scoped_lock lock(mutex);
    return projections;
  }
};

struct LayerTape::State {
  std::uint64_t owner = 0;
  nn::Projections projections;
  /// [..., length, heads × size]; q and k are after the rotation.
  Tensor q, k, v, attended;
  Tensor statistics;
};

}  // namespace headwise
