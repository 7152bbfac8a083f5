// ALiBi's distances are measured from a row's nearest key, so that those of a far position do not absorb the scores.
// What that leaves out of all of them, the remainder, comes back in the row's statistics and log-sum-exp.
#pragma once

#include "engine/core/inline.h"
#include "engine/core/integer.h"

namespace headwise {

HEADWISE_INLINE Index nearest_key(Index position, Range keys) {
  return keys.empty() ? position : clamped(position, keys.begin, keys.end - 1);
}

struct AlibiRemainder {
  /// The part that the statistics count. Past 2²⁴, float32 could not tell a row's maximum within a factor of e.
  double counted = 0;
  double uncounted = 0;

  HEADWISE_INLINE AlibiRemainder(double slope, Index position, Range keys) {
    constexpr double most = 0x1p24;
    const Index gap = position - nearest_key(position, keys);
    const double whole = gap == 0 ? 0 : -slope * static_cast<double>(larger(gap, -gap));
    counted = whole < -most ? -most : whole;
    counted = counted > most ? most : counted;
    uncounted = whole - counted;
  }

  /// From a maximum among the kernels' scores to the true one, and back. The two roundings need not cancel.
  template <class T>
  [[nodiscard]] HEADWISE_INLINE T added_to(T maximum) const {
    return static_cast<T>(maximum + counted);
  }
  template <class T>
  [[nodiscard]] HEADWISE_INLINE T taken_from(T maximum) const {
    return static_cast<T>(maximum - counted);
  }
};

}  // namespace headwise
