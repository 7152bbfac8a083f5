#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "engine/core/buffer.h"
#include "engine/core/team.h"
#include "headwise/multi_head_attention.h"

namespace headwise {

/// A hash of the shape and contents of each entry of a tensor's batch, along its first axis.
using Fingerprints = std::vector<std::uint64_t>;

[[nodiscard]] Fingerprints fingerprints(const TensorView& tokens, Team& team);

struct KVCache::State {
  /// The owner of a cache that the next layer may take over, if the shapes fit. No layer has this id.
  static constexpr std::uint64_t no_owner = ~std::uint64_t{0};

  std::optional<DType> kind;
  /// The minimum capacity.
  Index reserved = 0;
  /// [batch..., heads, capacity, size]
  Tensor keys, values;
  std::atomic<Index> length = 0;
  /// The layer that filled it.
  std::uint64_t owner = 0;
  /// Of the context and the value input, in cross-attention.
  std::optional<Fingerprints> context;
  std::atomic<bool> in_use = false;

  /// A call holds the cache with a standard lock. One that finds it in use throws, and does not wait.
  void lock();
  void unlock() { in_use = false; }

  /// Makes room for tensors of these shapes, keeping the first `length` tokens.
  void make_room(DType type, const Dims& key_shape, const Dims& value_shape, Team& team);

  /// For the Python bindings, which save and restore a cache.
  [[nodiscard]] static State& of(KVCache& cache) { return *cache.state_; }
};

}  // namespace headwise
