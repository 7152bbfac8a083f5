// What a model's attention layers are given, for one sample.
#pragma once

#include "models/runtime/samples.h"

namespace headwise::runtime {

struct AttentionCall {
  NodeId node;
  /// [1, length, width].
  Array x, context;
  /// [heads, length, size], after any rotation.
  Array q, k, v, heads;
  /// The inputs that the queries and the keys come from.
  std::size_t query_input, key_input;
};

/// Trailing padding that mask_zero hides is left out.
[[nodiscard]] std::vector<AttentionCall> observe(const State& state, const Samples& samples, Index sample,
                                                 const Context& context);

}  // namespace headwise::runtime
