#pragma once

#include "models/runtime/state.h"

namespace headwise::runtime {

/// The network's class_weight for each class, or nothing if it has none. A key is a label as the data spells it, in any
/// letter case, or else a class's index. Throws InvalidArgument if it is neither.
[[nodiscard]] std::vector<float> class_weights(const State& state);

}  // namespace headwise::runtime
