// Heads that are wider than the engine takes, as in attention over the channels of a picture of any size. The rewriter
// leaves a block that it can tell is such, so these are the ones whose size is known only at run time.
#pragma once

#include <vector>

#include "block.h"

namespace headwise::ort {

inline constexpr Index max_head_size = 1024;

/// The whole of softcap(scale · q·k) + bias, in the order [..., heads, queries, keys].
[[nodiscard]] std::vector<float> scores_of(const Block& block, const View<const float>& bias);

}  // namespace headwise::ort
