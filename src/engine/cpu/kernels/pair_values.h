// Oᵀ += Vᵀ·Pᵀ from 16-bit pairs of neighbouring keys.
//
// bfloat16 pairs hold v exactly, and round the weights. For integers, each value is
// scaled by its own magnitude m, so that a large one costs no digits to rows that cannot see it. The weights take m
// over, and a row's terms p·m on a tile are scaled so that no sum passes 2³¹. m is the value's length with its largest
// element counted five times, since the errors in one channel do not average out as those in many do.
//
// In every case the error is a share of the terms, not of their sum. So each row keeps Σ (p·m)², and one whose output
// ends up small beside that is in doubt, and is done again in float32. So is one that met NaN, infinity or underflow.
#pragma once

#include "engine/cpu/kernels/key_pairs.h"
#include "engine/cpu/kernels/query_block.h"

namespace headwise::cpu::HEADWISE_ISA {

class PairValues {
 public:
  PairValues(const ProductKind* kind, const ScannedProblem& problem, const QueryBlock<float>& block, Index most_rows,
             Worker& worker);

  /// `v` starts at the tile's first key. `spare` has room for the tile as floats.
  void load_values(const Source& v, Range tile, Tile<float> spare);

  /// The rows that the scores need before and after them, for their pairs' padding.
  static constexpr Index margin = 32;

  /// Whether `weigh` makes the weights. Integers need them all before they can round one, and take them as floats.
  [[nodiscard]] bool weighs() const { return kind_->packing != Packing::int16; }
  /// Turns one vector's column of scores into pairs of P = e^(S − shift) after dropout, and returns Σ P before it.
  Floats weigh(const Panel<float>& panel, const Visible& visible, Index lane, float* scores, Floats shift);

  /// Runs `product`, which is the float32 one on the visible keys, on pairs.
  void multiply(const Panel<float>& panel, const Visible& visible, Product<float> product, Prefetcher& prefetcher);

  /// All ones in the lanes that are not in doubt, for the vector of rows from `row` on and its unnormalised outputs.
  [[nodiscard]] Vec<std::int32_t> trusted(Index row, Tile<float> outputs) const;

 private:
  template <bool Drops>
  Floats weigh_as(Index row, Range keys, Index lane, float* scores, Floats shift);
  void round_weights(const Visible& visible, Index lane, float* weights, float* units);
  /// How many keys come before this one in its step.
  [[nodiscard]] Index lead_of(Index key) const { return key & (kind_->step() - 1); }

  const ProductKind* kind_;
  const QueryBlock<float>& block_;
  Index size_;
  bool drops_;
  /// Steps lie on fixed boundaries, wherever the tile begins, so that a row's bits do not depend on its block.
  Index first_key_ = 0;
  KeyPairs values_;
  float* magnitudes_;
  /// Σ (p·m)² for each row, and for the panel at hand on this tile alone.
  float *squares_, *tile_squares_;
};

}  // namespace headwise::cpu::HEADWISE_ISA
