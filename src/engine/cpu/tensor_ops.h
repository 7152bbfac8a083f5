// Threaded moves between floating-point or quantized tensors of any types and strides.
#pragma once

#include "engine/core/team.h"
#include "engine/cpu/plans.h"
#include "headwise/tensor.h"

namespace headwise::cpu {

/// The last two axes of `view`, starting at `data`.
[[nodiscard]] Strided last_two_axes(const TensorView& view, const void* data);

/// The shapes are equal, apart from leading axes of size 1.
void copy_to(const MutableTensorView& destination, const TensorView& source, Team& team);

void fill_with_zeros(const MutableTensorView& destination, Team& team);

/// Each axis of `source` is a multiple of the destination's, counting from the end, and consecutive entries are
/// summed, in float64 and in order. The last axes are equal. The destination may be the source's first slice.
void sum_to(const MutableTensorView& destination, const TensorView& source, Team& team);

/// With one more axis, of size 1, so that sum_to can sum over the last. A first axis of size 1 makes room for it.
[[nodiscard]] MutableTensorView as_column(MutableTensorView view);

}  // namespace headwise::cpu
