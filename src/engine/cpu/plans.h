// What the drivers tell the kernels, and the tile sizes that they agree on.
#pragma once

#include <cstddef>

#include "engine/core/problem.h"
#include "engine/cpu/products.h"
#include "engine/cpu/rows.h"
#include "engine/cpu/source.h"

namespace headwise::cpu {

// These fix the order of every sum, and so the bits of a result. None may depend on the thread count.
inline constexpr Index forward_tile_keys = 128;
inline constexpr Index decode_tile_keys = 64;
inline constexpr Index split_keys = 512;
inline constexpr Index backward_tile_keys = 96;
inline constexpr Index max_backward_rows = 192;
inline constexpr Index matmul_depth = 256;

/// Up to this many rows in a unit, the head size goes across the SIMD lanes; past it, the rows do.
inline constexpr Index max_decode_rows = 10;
/// The same where keys and values are quantized blocks, and are multiplied as integers.
inline constexpr Index max_block_rows = 24;
/// Up to this many rows in a unit, its keys are split between tasks.
inline constexpr Index max_split_rows = 64;

/// The most that rounding to 16-bit integers may move a score, or an output relative to its norm, as a standard
/// deviation. It is a third of what the contract allows.
inline constexpr float max_deviation = 3.3e-4F;
/// Beside a larger bias, the least change in a score may move their sum by a whole step of float32.
inline constexpr float max_rounded_score = 512;

/// A stride for rows of `columns` that spreads them over the sets of a cache.
template <class T>
HEADWISE_INLINE constexpr Index padded_stride(Index columns) {
  constexpr Index line = 64 / sizeof(T);
  const Index stride = round_up(columns, line);
  return stride % (4 * line) == 0 ? stride + line : stride;
}

/// A task is one block of a unit's rows on one split of its keys.
struct ForwardPlan {
  const ScannedProblem& problem;
  ForwardResults results;
  /// 0 when only the statistics are wanted.
  Index value_size = 0;
  Index block_rows = 0;
  Index blocks = 1;
  Index splits = 1;
  /// So many of the first splits have half the keys.
  Index short_splits = 0;
  /// With several splits: [unit, split, row] records of the maximum, the sum, the unnormalised output, and the variance
  /// of that output's rounding errors.
  std::byte* partials = nullptr;
  Products products = {};
  BlockMethods block_methods = {};
  /// [unit, row], or null if no row needs this check. The first attempt sets it for each row that may be
  /// inaccurate, and a second attempt computes only those.
  bool* inaccurate = nullptr;
  bool is_second_attempt = false;
  /// In prefill, at most forward_tile_keys.
  Index tile_keys = forward_tile_keys;
  /// In decode, a task has up to so many of an entry's units, whose keys lie side by side.
  Index units_together = 1;
  /// Otherwise tasks go split by split, but those of the last so many splits, of any units, block by block.
  Index last_splits = 1;

  [[nodiscard]] HEADWISE_INLINE Index unit_groups() const {
    return ceil_div(problem.units_per_entry(), units_together);
  }
  [[nodiscard]] HEADWISE_INLINE Index start_of_split(Index split) const {
    return split * split_keys - smaller(split, short_splits) * (split_keys / 2);
  }
  [[nodiscard]] HEADWISE_INLINE Range keys_of_split(Index split) const {
    return {start_of_split(split), split + 1 < splits ? start_of_split(split + 1) : problem.keys};
  }
  [[nodiscard]] HEADWISE_INLINE Index partial_size() const { return 3 + value_size; }
  /// Whether this attempt computes a row, counted through all the units.
  [[nodiscard]] HEADWISE_INLINE bool computes(Index row) const { return !is_second_attempt || inaccurate[row]; }
};

/// Some rows of a unit on some of its keys. Both begin on a block's and a tile's boundary.
struct Cell {
  Index unit = 0;
  Range rows;
  Range keys;
  /// The unit's running sums if other cells share them, and null if this cell is the whole unit.
  std::byte* sums = nullptr;
  /// Bytes to this unit's copy of the bias's gradient.
  Index bias_copy = 0;
  /// The tasks that add to its sums before it, or −1.
  Index after[2] = {-1, -1};
};

class BackwardSchedule;

/// Sets `cell` to the `step`th of a task. False when the task has no more.
bool find_cell(const BackwardSchedule& schedule, Index task, Index step, Cell& cell);

/// Where a unit's running sums lie, in elements. dq is transposed, in panels; dk and dv have padded rows.
/// A few rows keep only dq, in padded rows.
struct SumsLayout {
  /// The keys that dk and dv have room for. If the rows are one block, every tile takes its turn in the room of one.
  Index keys = 0;
  Index key_stride = 0;
  Index value_stride = 0;
  Index dv_start = 0;
  Index dq_start = 0;
  Index size = 0;
};

struct BackwardPlan {
  const ScannedProblem& problem;
  BackwardInputs inputs;
  /// No two units share a row of dq, dk or dv. dbias is added to, and so is dq when rows are selected.
  Operand dq = {}, dk = {}, dv = {}, dbias = {};
  /// [unit, row]: Σ output·output_gradient. Null when only dv is wanted.
  std::byte* deltas = nullptr;
  Index block_rows = 0;
  Index tile_keys = backward_tile_keys;
  SumsLayout sums = {};
  Products products = {};
};

/// c = a·b + addend. A task is `block_rows` rows by `block_columns` columns of c.
struct MatmulPlan {
  Strided a;
  /// [panel, depth, panel width]
  const std::byte* packed_b;
  Strided addend, c;
  Index rows, depth, columns;
  Index block_rows, block_columns;
};

}  // namespace headwise::cpu
