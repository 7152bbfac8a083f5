// The dropout pattern, as a function of (seed, batch entry, head, query, key) alone.
//
// Each row and each key is hashed once, thoroughly. Two multiplications then join them, which is all the work
// that is done for each weight.
#pragma once

#include <cstdint>

#include "engine/core/inline.h"
#include "engine/core/integer.h"

namespace headwise {

/// A bijection of 64-bit words in which every bit depends on every bit: the SplitMix64 step.
HEADWISE_INLINE constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

struct Dropout {
  bool active = false;
  /// A weight is dropped if its 31-bit draw is at most this.
  std::int32_t last_dropped = 0;
  /// 1/(1 − rate), or 0 when everything is dropped.
  double kept_scale = 1;
  std::uint64_t seed = 0;
  /// Where a problem is a block of a longer sequence: the global index of its first query and key.
  Index first_query = 0;
  Index first_key = 0;

  [[nodiscard]] static Dropout with_rate(double rate, std::uint64_t seed) {
    const auto dropped = static_cast<Index>(rate * 0x1p31);
    return {rate > 0, static_cast<std::int32_t>(dropped - 1), rate < 1 ? 1 / (1 - rate) : 0, mix_bits(seed)};
  }

  [[nodiscard]] HEADWISE_INLINE std::uint64_t row_hash(Index entry, Index head, Index query) const {
    std::uint64_t hash = mix_bits(seed + static_cast<std::uint64_t>(entry));
    hash = mix_bits(hash + static_cast<std::uint64_t>(head));
    return mix_bits(hash + static_cast<std::uint64_t>(first_query + query));
  }

  [[nodiscard]] HEADWISE_INLINE std::uint32_t key_hash(Index key) const {
    return static_cast<std::uint32_t>(mix_bits(~seed + static_cast<std::uint64_t>(first_key + key)));
  }

  /// A 31-bit draw. `Word` is std::uint32_t or a vector of them.
  template <class Word>
  [[nodiscard]] HEADWISE_INLINE static Word draw(Word row_low, Word row_high, std::uint32_t key) {
    Word x = (row_low ^ key) * 0x85ebca6bU;
    x = ((x ^ (x >> 15U)) + row_high) * 0xc2b2ae35U;
    return x >> 1U;
  }

  [[nodiscard]] HEADWISE_INLINE bool keeps(std::uint64_t row, Index key) const {
    const auto value = draw(static_cast<std::uint32_t>(row), static_cast<std::uint32_t>(row >> 32U), key_hash(key));
    return static_cast<std::int32_t>(value) > last_dropped;
  }
};

}  // namespace headwise
