// Whether tensors share memory.
#pragma once

#include "headwise/tensor.h"

namespace headwise {

/// Whether a byte belongs to both. Views that only interleave, as the parts of a packed qkv do, share none. Both must
/// be well formed. Strides so irregular that a short search cannot tell count as sharing.
[[nodiscard]] bool overlaps(const TensorView& first, const TensorView& second);

/// The same for two elements of one view.
[[nodiscard]] bool overlaps_itself(const TensorView& view);

}  // namespace headwise
