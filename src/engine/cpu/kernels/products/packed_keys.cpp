#include "engine/cpu/kernels/products/packed_keys.h"

namespace headwise::cpu::HEADWISE_ISA {

PackedKeys::PackedKeys(const ProductKind& kind, Index max_keys, Index size, Worker& worker) : kind_(kind), size_(size) {
  const Index depth = kind.depth_of(max_keys);
  rows_ = take_padded<float>(worker, depth, size);
  if (kind.is_amx()) columns_ = take_padded<float>(worker, round_up(size, lanes<float>), depth);
}

void PackedKeys::finish(Range keys) {
  if (!kind_.is_amx()) return;
  constexpr Index side = lanes<float>;
  const Range pairs{keys.begin / 2, ceil_div(keys.end, 2)};
  const Range padded{pairs.begin / side * side, round_up(pairs.end, side)};
  clear_rows(rows_, {padded.begin, pairs.begin}, size_);
  clear_rows(rows_, {pairs.end, padded.end}, size_);
  for (Index pair = padded.begin; pair < padded.end; pair += side) {
    for (Index column = 0; column < size_; column += side) {
      Floats square[side];
      HEADWISE_UNROLL for (Index i = 0; i < side; ++i) square[i] = load(rows_.row(pair + i) + column);
      transpose<float>(square);
      HEADWISE_UNROLL for (Index i = 0; i < side; ++i) store(columns_.row(column + i) + pair, square[i]);
    }
  }
}

void PackedKeys::multiply(Index first_key, Product<float>& product, Prefetcher& prefetcher) const {
  if (kind_.is_amx()) {
    product.a = columns_.from(0, first_key / 2);
    run_packed(kind_, product, prefetcher);
  } else {
    product.a = room_from(first_key);
    run_packed_transposed(kind_, product, prefetcher);
  }
}

}  // namespace headwise::cpu::HEADWISE_ISA
