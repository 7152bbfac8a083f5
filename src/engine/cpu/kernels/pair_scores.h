// Sᵀ = K·Qᵀ from 16-bit pairs.
//
// bfloat16 pairs hold q and k exactly. For integers, each row of q and k is scaled to a length of about 2^15.5, so
// that by Cauchy and Schwarz no sum passes 2³¹. A score is then off by about 9e-6·‖scale·q‖·‖k‖, and where that is too
// much the tile takes the float32 product. That is settled for each panel from the keys that it may see, so it does not
// depend on the block.
#pragma once

#include "engine/cpu/kernels/pairs.h"
#include "engine/cpu/kernels/query_block.h"

namespace headwise::cpu::HEADWISE_ISA {

class PairScores {
 public:
  PairScores(const ProductKind* kind, const ScannedProblem& problem, QueryBlock<float>& block, Index most_rows,
             Index most_keys, Worker& worker);

  /// In place of the block's own. With integers, panels that see few keys are left to the block.
  void load_queries();
  /// `spare` has room for the tile as floats, and must outlast the scores of it.
  void load_keys(const Source& k, Index count, Tile<float> spare);
  /// As the block's own. The first visible key is the tile's number `skip`.
  void score(const Panel<float>& panel, const Visible& visible, Index skip, Tile<float> scores, Prefetcher& prefetcher,
             float* mod_slopes = nullptr) const;

 private:
  [[nodiscard]] bool rounds() const { return kind_->packing == Packing::int16; }
  [[nodiscard]] Tile<float> queries(const Panel<float>& panel) const {
    return {queries_ + panel.first * depth_, panel_width<float>};
  }
  void quantize(const Panel<float>& panel);
  [[nodiscard]] bool are_fine_enough(const Panel<float>& panel, Range keys) const;

  const ProductKind* kind_;
  const ScannedProblem& problem_;
  QueryBlock<float>& block_;
  Index depth_;
  /// The part of the scale that bfloat16 queries cannot take exactly.
  float factor_ = 1;
  float* queries_;
  Tile<float> spare_pairs_, keys_{}, float_keys_{};
  float *query_units_, *key_units_;
  /// For each panel, the largest unit of a key that it may take as integers.
  float* limits_;
};

}  // namespace headwise::cpu::HEADWISE_ISA
