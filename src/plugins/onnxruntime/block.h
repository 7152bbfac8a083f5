// One attention, or a part of one, as the engine is to see it.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "view.h"

namespace headwise::ort {

/// Key j passes it for query i where positions[j] ≤ bounds[i].
struct Threshold {
  View<const Index> positions, bounds;
};

/// The keys from first + i to last + i, for query i. An absent side is open.
struct Band {
  std::optional<Index> first, last;
};

struct Block {
  /// q and the output have the scores' whole shape. k and v may have fewer heads.
  View<const float> q, sinks;
  /// Of float32 or float16, so their strides count bytes.
  View<const std::byte> k, v;
  bool has_half_keys = false;
  View<float> output;
  /// A score's bias is in the table whose number has a bit for each threshold that it passes.
  Threshold thresholds[2];
  View<const float> tables[4];
  int threshold_count = 0;
  double scale = 1, softcap = 0;
  /// A bias from here down hides its key, if the row has one above a thousandth of it.
  float hiding = -1e9F;
  /// Whether a row whose softmax is NaN gives zeros.
  bool is_guarded = false;
  /// Whether a row with every key hidden gives zeros, while a NaN among the scores stays one.
  bool is_zero_if_hidden = false;
  const headwise_context* context = nullptr;

  [[nodiscard]] Index queries() const { return q.shape[rows_axis]; }
  [[nodiscard]] Index keys() const { return k.shape[rows_axis]; }
  [[nodiscard]] Block part(int axis, Index first, Index count) const;

  /// In the first matrix of the tables and thresholds.
  [[nodiscard]] float bias_at(Index query, Index key) const {
    int number = 0;
    for (int index = 0; index < threshold_count; ++index) {
      const auto& [positions, bounds] = thresholds[index];
      number += positions.at(query, key) <= bounds.at(query, key) ? 1 << index : 0;
    }
    return tables[number].at(query, key);
  }

  /// Calls `visit(part)` for each index of the leading axes on which `varies(axis)`.
  template <class Varies, class Visit>
  void split(const Varies& varies, const Visit& visit, int axis = 0) const {
    while (axis < rows_axis && (q.shape[axis] == 1 || !varies(axis))) ++axis;
    if (axis == rows_axis) return visit(*this);
    for (Index index = 0; index < q.shape[axis]; ++index) part(axis, index, 1).split(varies, visit, axis + 1);
  }

  template <class Visit>
  void for_each_head(const Visit& visit) const {
    split([](int) { return true; }, visit);
  }

  /// With this bias in place of the tables. With a band, the rows that see no key are left for the caller to write.
  void attend(const View<const float>& bias, const std::optional<Band>& band = {}) const;
};

/// Computes a block with the bias that its thresholds and tables describe, and skips the keys that this hides.
void attend_masked(const Block& block);

// Heads that are wider than the engine takes, as in attention over the channels of a picture of any size. The rewriter
// leaves a block that it can tell is such, so these are the ones whose size is known only at run time.

inline constexpr Index max_head_size = 1024;

/// The whole of softcap(scale · q·k) + bias, in the order [..., heads, queries, keys].
[[nodiscard]] std::vector<float> scores_of(const Block& block, const View<const float>& bias);

}  // namespace headwise::ort
