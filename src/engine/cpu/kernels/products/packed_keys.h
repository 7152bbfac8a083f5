// Rows of k or v in pairs of neighbouring keys: the left operand of a product that sums over keys.
#pragma once

#include "engine/cpu/kernels/gemm/product.h"
#include "engine/cpu/kernels/products/packing.h"

namespace headwise::cpu::HEADWISE_ISA {

class PackedKeys {
 public:
  PackedKeys(const ProductKind& kind, Index max_keys, Index size, Worker& worker);

  /// Where to pack rows, from the pair that has this key on.
  [[nodiscard]] Tile<float> room_from(Index key) const { return rows_.from(key / 2); }
  /// Says which keys have been packed. For AMX, this pads them with zeros to whole registers, and transposes them.
  void finish(Range keys);

  /// Runs a transposed product of pairs, with these as `a`. `first_key` and the depth are in the kind's whole steps.
  void multiply(Index first_key, Product<float>& product, Prefetcher& prefetcher) const;

 private:
  const ProductKind& kind_;
  Index size_;
  /// AMX cannot read down columns, and needs the transpose.
  Tile<float> rows_{}, columns_{};
};

}  // namespace headwise::cpu::HEADWISE_ISA
