// What both passes do with a few rows, which are too few to fill the lanes: the head size goes across those in the
// products, and the keys do elsewhere. Both get their scores here, so they get the same bits.
#pragma once

#include "engine/cpu/kernels/gemv/block_products.h"
#include "engine/cpu/kernels/gemv/row_products.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Scratch memory for rows of whole vectors.
template <class T>
HEADWISE_INLINE Tile<T> take_rows(Worker& worker, Index rows, Index columns) {
  const Index stride = round_up(columns, lanes<T>);
  return {worker.take<T>(rows * stride), stride};
}

/// A tile has up to decode_tile_keys keys, and that is the stride of its scores and weights.
template <class T>
class FewRows {
 public:
  FewRows(const ScannedProblem& problem, const BlockMethods& methods, Index max_rows, Worker& worker);

  /// Keeps it as query number `index`, multiplied by the scale.
  void load_query(Index entry, const Row& row, Index index);
  [[nodiscard]] Tile<T> queries() const { return queries_; }

  /// The products of some queries of one unit, from its first on, with a tile of keys.
  void score(Range rows, const Stream& k, Tile<T> scores, StreamPrefetcher& prefetcher);
  void add_values(const WeightedSums<T>& rows, const Stream& v, StreamPrefetcher& prefetcher);

  /// At the rows where they lie, or else at a copy that the products can read. A copy lasts until the next.
  void point_at(const Source& source, Index count, Index columns, Stream& stream) const;
  /// The same for `score` and `add_values`, which also read quantized blocks where they lie.
  void point_at_stored(const Source& source, Index count, Index columns, Stream& stream) const;
  /// At a copy with zeros for what is not finite.
  void point_at_finite(const Source& source, Index count, Index columns, Stream& stream) const;

  /// results[row][key] = left[row]·right[key]. Each group of rows fetches the same lines.
  static void multiply(Tile<T> left, Index rows, const Stream& right, Tile<T> results, StreamPrefetcher& prefetcher);
  /// sums[row] = rescale[row]·sums[row] + Σ weights[row][key]·right[key]
  static void add_weighted(Tile<T> weights, Index rows, const Stream& right, const T* rescale, Tile<T> sums,
                           StreamPrefetcher& prefetcher);

  /// Turns a row's products into its scores, with −∞ up to the end of the last vector. `mod_derivatives`, if given,
  /// gets an active ScoreMod's derivative.
  void apply_options(Index entry, const Row& row, Range tile, T* scores, T* mod_derivatives = nullptr) const;

 private:
  void point_at_scratch(Index count, Index columns, Stream& stream) const;

  const ScannedProblem& problem_;
  Tile<T> queries_, options_, scratch_;
  static constexpr bool reads_blocks = std::is_same_v<T, float>;
  BlockProducts blocks_;
};

}  // namespace headwise::cpu::HEADWISE_ISA
