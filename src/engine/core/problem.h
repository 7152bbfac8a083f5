// The meaning of one call, checked and normalised. Back ends see nothing else.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/core/dropout.h"
#include "engine/core/inline.h"
#include "engine/core/integer.h"
#include "engine/core/score_mod.h"
#include "headwise/tensor.h"

namespace headwise {

inline constexpr int max_batch_rank = max_rank - 3;

/// A tensor seen as [batch..., heads, rows, columns]. Strides count bytes, and are 0 where it is broadcast.
struct Operand {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  bool present = false;
  Index batch_strides[max_batch_rank] = {};
  Index head_stride = 0;
  Index row_stride = 0;
  Index column_stride = 0;
  /// The query heads that share each of its heads.
  Index head_group = 1;

  HEADWISE_INLINE explicit operator bool() const { return present; }
};

/// Sees the last `inner_axes` axes of `view` as the first of (heads, rows, columns), and those before as the batch.
[[nodiscard]] Operand make_operand(const TensorView& view, int batch_rank, int inner_axes);

/// Stands for an open side of a window. Adding any position to it stays far from overflow.
inline constexpr Index unbounded = Index{1} << 61;
inline constexpr Index max_offset = Index{1} << 40;

/// The GPU's kernels hold a row in their registers.
inline constexpr Index max_device_head_size = 512;

/// Where keys and values lie in pages: key i is row i % length of page number pages[i / length].
struct Paging {
  /// Null where they lie in a row.
  const Index* pages = nullptr;
  /// Each batch entry's list begins so far after the one before.
  Index pages_per_entry = 0;
  Index length = 0;
  /// Bytes from one page to the next.
  Index key_stride = 0;
  Index value_stride = 0;
};

struct Problem {
  int batch_rank = 0;
  Index batch_shape[max_batch_rank] = {};
  Index batch = 1;
  Index heads = 1;
  /// Consecutive query heads that share both a key head and a value head.
  Index group = 1;
  Index queries = 0;
  Index keys = 0;
  Index head_size = 0;
  Index value_size = 0;

  /// Without v, the result is the weights themselves.
  Operand q, k, v;
  Paging paging;
  Operand mask, bias, alibi, sinks;
  Operand offsets, key_lengths;
  /// Its columns are the keys.
  Operand segments;

  /// The result has `rows` rows for each head. Row i is query selected_queries[i], or query i if that is null.
  Index rows = 0;
  const Index* selected_queries = nullptr;

  /// Where this is a block of a longer sequence: the keys of that on each side. `key_lengths` and `segments` count
  /// them.
  Index keys_before = 0;
  Index keys_after = 0;

  /// Added to `offsets`, if there are any.
  Index offset = 0;
  /// A causal problem has window_right 0.
  Index window_left = unbounded;
  Index window_right = unbounded;
  double scale = 1;
  ScoreMod<double> score_mod;
  Dropout dropout;

  [[nodiscard]] HEADWISE_INLINE Index all_keys() const { return keys_before + keys + keys_after; }

  [[nodiscard]] HEADWISE_INLINE Index query_of(Index row) const {
    return selected_queries != nullptr ? selected_queries[row] : row;
  }

  [[nodiscard]] HEADWISE_INLINE std::byte* address(const Operand& operand, Index entry, Index head = 0, Index row = 0,
                                                   Index column = 0) const {
    if (operand.head_group != 1) head /= operand.head_group;
    Index bytes = head * operand.head_stride + row * operand.row_stride + column * operand.column_stride;
    for (int axis = batch_rank - 1; axis > 0; --axis) {
      bytes += entry % batch_shape[axis] * operand.batch_strides[axis];
      entry /= batch_shape[axis];
    }
    return operand.data + (bytes + entry * operand.batch_strides[0]);
  }

  /// The batch's shape, followed by `inner`.
  [[nodiscard]] Dims shape(const Dims& inner) const;
};

struct ForwardResults {
  Operand output, lse, statistics;
};

struct BackwardInputs {
  Operand output, statistics, output_gradient, lse_gradient;
};

}  // namespace headwise
