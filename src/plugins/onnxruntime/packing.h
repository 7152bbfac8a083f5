// Attention on a batch whose padding has been left out. Its tokens lie one after another, as [1, heads, tokens, size].
// Its mask is still that of the padded batch, and `kept`, of [batch, length], says where each token stood.
#pragma once

#include "block.h"

namespace headwise::ort {

/// Packed tokens with the shape of the padded batch. That is where they really lie only if all are kept.
template <class T>
[[nodiscard]] View<T> with_padded_shape(View<T> packed, const View<const Index>& kept) {
  packed.shape[batch_axis] = kept.shape[rows_axis];
  packed.shape[rows_axis] = kept.shape[columns_axis];
  packed.strides[batch_axis] = packed.shape[rows_axis] * packed.strides[rows_axis];
  return packed;
}

/// The block's q, k, v and output come from `with_padded_shape`.
void attend_packed(const Block& block, const View<const Index>& kept);

/// Keeps the whole of each sequence in which a token that is not kept would get any weight, from a kept one or from
/// itself. Of the block, only the mask and q's shape are read.
void keep_visible_padding(const Block& block, const View<Index>& kept);

/// The keys of all sequences that the mask hides even from their own query.
[[nodiscard]] Index count_padding(const Block& block);

}  // namespace headwise::ort
