// The products of attention as policies. A policy packs its operands, multiplies them, and says which rows came out too
// inaccurate. The loops in forward/ and backward/ see only these interfaces.
//
//   float.h           multiply-adds in the kernel's own type T
//   int16.h           operands scaled to 16-bit integers, for the forward pass
//   bfloat16.h        bfloat16 operands
//   packed_scores.h   the scores of those two, and of float16 operands
//
// A call covers a panel's rows on a tile's keys, which is thousands of instructions, so being virtual costs nothing.
#pragma once

#include "engine/cpu/kernels/scores/query_block.h"

namespace headwise::cpu::HEADWISE_ISA {

/// What a kernel gives its policies.
template <class T>
struct PolicyContext {
  const ScannedProblem& problem;
  QueryBlock<T>& block;
  /// The most rows in a block, and the most keys in a tile.
  Index max_rows, max_keys;
  Worker& worker;
};

/// Sᵀ = K·(scale·Q)ᵀ, with the options applied.
template <class T>
class ScoreProduct {
 public:
  /// Packs the queries of the block's rows.
  virtual void load_queries() = 0;
  /// Packs a tile of keys. `scratch` has room for it as T, and must outlast its scores. If the policy has the
  /// keys as T, it returns them for the caller to use too, and otherwise a null tile. `walk` says how the caller reads
  /// them.
  virtual Tile<T> load_keys(const Source& k, Index count, Tile<T> scratch, Walk walk) = 0;
  /// As QueryBlock::score. The first visible key is the tile's number `skip`.
  virtual void score(const Panel<T>& panel, const Visible& visible, Index skip, Tile<T> scores, Prefetcher& prefetcher,
                     T* mod_derivatives) const = 0;
  /// A policy with the accuracy of T, which shares this one's loaded queries.
  virtual ScoreProduct& exact() { return *this; }
};

/// P = e^(S − shift), and Oᵀ = rescale·Oᵀ + Vᵀ·Pᵀ. The policy makes P, so that it can write it packed.
template <class T>
class ValueProduct {
 public:
  /// The spare rows before and after a panel's scores. Packing pads the scores to an instruction's whole steps.
  static constexpr Index margin = 32;

  /// A bit for each of the panel's rows that is worth this policy's attempt. The others take the exact products at
  /// once. It is asked of a block's panels in order, and `scratch` has room for a tile of values.
  [[nodiscard]] virtual std::uint64_t accepted_rows(const Panel<T>& panel, Tile<T> /*scratch*/) {
    return panel.all_rows();
  }
  /// Packs a tile of values. `v` starts at the tile's first key, and `scratch` has room for the tile as T.
  virtual void load_values(const Source& v, Range tile, Tile<T> scratch) = 0;
  /// Whether that tile is known to have no NaN or infinity.
  [[nodiscard]] virtual bool has_finite_values() const { return false; }
  /// Turns the scores of the vector of rows from `lane` on into P after dropout, and returns Σ P before it.
  virtual Vec<T> exponentiate(const Panel<T>& panel, const Visible& visible, Index lane, T* scores, Vec<T> shift) = 0;
  /// Runs `product` on the visible keys. The policy fills in its `a`, and adapts the rest to its packing.
  virtual void add_values(const Panel<T>& panel, const Visible& visible, Product<T>& product,
                          Prefetcher& prefetcher) = 0;
  /// After the last tile: a bit for each of the panel's rows that must be computed again by the exact products. The
  /// arguments are the panel's state in the online softmax.
  [[nodiscard]] virtual std::uint64_t flag_inaccurate_rows(const Panel<T>& /*panel*/, Tile<T> /*outputs*/,
                                                           const T* /*row_max*/, const T* /*row_sum*/) const {
    return 0;
  }
  /// Also then: the variance of the rounding errors in the unnormalised output of one of the block's rows.
  [[nodiscard]] virtual T variance(Index /*row*/) const { return 0; }
};

/// The four products that the backward pass has beside the scores. The caller describes each as a plain Product
/// on T. The policy swaps in its packed operands, and runs it. `skip` is the tile's number of the first visible key.
template <class T>
class GradientProducts {
 public:
  /// The spare rows after P and dS, since AMX reads whole registers of rows.
  static constexpr Index margin = lanes<T>;

  /// Packs rows of q, dO or dOᵀ in place, as the right operand of a product.
  virtual void pack_rows(Tile<T> /*tile*/, Index /*rows*/, Index /*columns*/) const {}
  /// Sets delta = Σ O·dO for a panel's rows, given dOᵀ as packed. It sums in the order of dP, so that dP − delta is
  /// exactly 0 for a row that sees one key, however large.
  virtual void sum_deltas(const Panel<T>& panel, Tile<T> output_gradients, T* deltas) = 0;
  virtual void load_values(const Strided& v, Index count, Tile<T> scratch) = 0;
  virtual void load_keys(Tile<T> k, Index count) = 0;
  /// dPᵀ = V·dOᵀ
  virtual void weight_gradients(Product<T>& product, Index skip, Prefetcher& prefetcher) const = 0;
  /// dQᵀ += Kᵀ·dSᵀ
  virtual void add_to_dq(Product<T>& product, Index skip, Prefetcher& prefetcher) const = 0;
  /// dV += Pᵀ·dO or dK += dSᵀ·Q. It may overwrite `a`.
  virtual void add_over_rows(Product<T>& product, Prefetcher& prefetcher) const = 0;
};

/// The policy for a row of the table in cpu/products.h. A null kind stands for multiply-adds in T. Policies live in
/// the worker's scratch memory, and are never destroyed.
template <class T>
ScoreProduct<T>& score_product(const PolicyContext<T>& context, const ProductKind* kind);
template <class T>
ValueProduct<T>& value_product(const PolicyContext<T>& context, const ProductKind* kind);
template <class T>
GradientProducts<T>& gradient_products(const PolicyContext<T>& context, const BackwardPlan& plan);

}  // namespace headwise::cpu::HEADWISE_ISA
