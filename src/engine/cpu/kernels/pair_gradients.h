// The backward pass's other four products, from pairs of bfloat16.
//
// dP = V·dO is exact. The rest round P and dS, which adds as much error as the rounding of the output has put into
// delta already. Each method takes the float32 product that it stands in for.
#pragma once

#include "engine/cpu/kernels/gradient_rows.h"
#include "engine/cpu/kernels/key_pairs.h"

namespace headwise::cpu::HEADWISE_ISA {

class PairGradients {
 public:
  PairGradients(const BackwardPlan& plan, Index most_keys, Worker& worker);

  /// `spare` has room for the tile as floats.
  void load_values(const Strided& v, Index count, Tile<float> spare);
  void load_keys(Tile<float> k, Index count);

  /// dPᵀ = V·dOᵀ, from the tile's key number `skip` on.
  void weight_gradients(Product<float> product, Index skip, Prefetcher& prefetcher) const;
  /// dQᵀ += Kᵀ·dSᵀ, likewise.
  void add_to_dq(Product<float> product, Index skip, Prefetcher& prefetcher) const;
  /// dV += Pᵀ·dO or dK += dSᵀ·Q, where b is in pairs already. It overwrites a.
  void add_over_rows(Product<float> product, Prefetcher& prefetcher) const;

 private:
  const ProductKind* kind_;
  const ScannedProblem& problem_;
  Tile<float> spare_pairs_, values_{}, score_gradients_;
  KeyPairs keys_;
};

}  // namespace headwise::cpu::HEADWISE_ISA
