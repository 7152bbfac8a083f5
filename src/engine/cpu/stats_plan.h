// What the driver of head_stats tells its kernel.
#pragma once

#include "engine/cpu/rows.h"
#include "headwise/head_stats.h"

namespace headwise::cpu {

/// The sums over a head's rows. The last counts the rows that see a key, which the others are divided by.
enum Total : std::uint8_t { entropy, distance, largest_weight, on_previous, on_same, on_next, on_first, seeing_rows };
/// After those, for each target: the weight on it, and the rows that have it.
HEADWISE_INLINE constexpr Index total_of_target(Index target) { return seeing_rows + 1 + 2 * target; }
inline constexpr Index total_count = total_of_target(max_targets);

/// `count` things cut into `bins` runs that differ in length by at most one.
struct Bins {
  Index count = 0;
  Index bins = 0;

  [[nodiscard]] HEADWISE_INLINE Index of(Index thing) const { return thing * bins / count; }
  [[nodiscard]] HEADWISE_INLINE Index start(Index bin) const { return ceil_div(bin * count, bins); }
};

struct StatsResults {
  Operand means[seeing_rows];
  Operand received;
  Operand pooled = {}, top_weights = {}, top_keys = {};
  Index pooled_rows = 0, pooled_columns = 0, top = 0;
  Operand query_weights = {}, targets = {}, on_targets = {};
  Index target_count = 0;
};

/// A task is one strip of one head's rows. It has sums of its own, which start as zeros.
struct StatsPlan {
  const ScannedProblem& problem;
  const StatsResults& results;
  Operand statistics;
  Bins row_bins, key_bins;
  Index block_rows, strip_rows, strips;
  /// The most rows of the pooled map that a strip reaches.
  Index strip_bins;
  /// [task, total_count], [task, keys] in the type that is computed in, and [task, strip_bins, key bins].
  double* totals = nullptr;
  std::byte* received = nullptr;
  double* pooled = nullptr;

  /// The last come first: under a causal mask they take longest.
  [[nodiscard]] HEADWISE_INLINE Range rows_of(Index task) const {
    return piece(strips - 1 - task % strips, strip_rows, problem.queries);
  }
};

}  // namespace headwise::cpu
