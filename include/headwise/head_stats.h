// What each head attends to, in memory that is linear in the length. docs/inspecting.md defines the statistics.
#pragma once

#include <optional>

#include "headwise/attention.h"

namespace headwise {

/// Results of any floating type. An absent one is not written.
struct HeadStats {
  /// Each is [..., heads]: a mean over the queries that see a key. Entropy is in nats.
  std::optional<MutableTensorView> entropy = {}, mean_distance = {}, max_weight = {};
  /// Likewise, the weight on the key before the query's position, at it, after it, and on key 0.
  std::optional<MutableTensorView> previous = {}, same = {}, next = {}, first = {};
  /// [..., heads, keys]: each key's weight, summed over the queries.
  std::optional<MutableTensorView> received = {};
  /// [..., heads, rows, columns], with at most as many as there are queries and keys. Query i falls in row
  /// ⌊i·rows/queries⌋, and keys likewise. A cell is the weight on its keys, as a mean over its queries.
  std::optional<MutableTensorView> pooled = {};
  /// Both or neither, as [..., heads, queries, count]: each query's largest weights in falling order, and their
  /// keys as int32. Where fewer than `count` are positive, the rest are 0 and −1.
  std::optional<MutableTensorView> top_weights = {}, top_keys = {};
  /// An input, as [..., heads, queries]: how much each query counts in the means and in `received`. 1 by default.
  std::optional<TensorView> query_weights = {};
  /// An input of int32, as [..., heads, queries, count]: keys for each query to look at. A negative one is none.
  std::optional<TensorView> targets = {};
  /// With `targets`, as [..., heads, count]: the weight on each, as a mean over the queries that have it.
  std::optional<MutableTensorView> on_targets = {};
};

inline constexpr std::int64_t max_top_weights = 256;
inline constexpr std::int64_t max_targets = 8;

/// The statistics of what attention_weights would give.
void head_stats(const TensorView& q, const TensorView& k, const HeadStats& results, const Options& options = {},
                const Context& context = {});

}  // namespace headwise
