// The two products of few_rows.h on quantized blocks. A number is scale·integer + centre, where only formats with a
// minimum have a centre, and the integer is at most `zero` in magnitude:
//
//   score  = Σ over blocks of  scale·(q·integers) + centre·Σ q
//   output = Σ over values of  (weight·scale)·integers + weight·centre
//
// So no key or value is ever dequantized. One block of a whole tile is laid out once (block_loads.h), and then serves
// all the rows (block_tile.h). The only error beyond float32's is in scaling the other operand to integers, which
// rounds each number to about 2⁻²² or 2⁻¹⁵ of the largest beside it. That error's variance follows from the norms of
// the stored integers. Scores are checked against it on each tile, and outputs once their splits are merged. Where
// values cancel, a small error in the scores is a large one in the output, so the second check counts those too.
#pragma once

#include "engine/cpu/kernels/gemv/block_tile.h"
#include "engine/cpu/kernels/tiles/transfer.h"

namespace headwise::cpu::HEADWISE_ISA {

/// sums[row] = rescale[row]·sums[row] + Σ weights[row][key]·v[key], for `count` rows of a unit. The weights are not
/// negative, and those past the tile's end may be cleared.
template <class T>
struct WeightedSums {
  Tile<T> weights;
  Index count;
  const T* rescale;
  Tile<T> sums;
  /// Each gains the variance of its row's new rounding errors, summed over the channels.
  T* variances;
  /// Whose rows they are, counted as the queries' units are.
  Index unit;
};

class BlockProducts {
 public:
  /// It needs no memory unless it takes the keys or the values.
  BlockProducts(const ScannedProblem& problem, const BlockMethods& methods, Index max_rows, Worker& worker);

  /// Prepares query number `row`. A unit's come in order.
  void load_query(Index row, const float* query);

  /// scores[i][key] = queries[rows.begin + i]·k[key]. This and `add_values` return false for a tile that they leave to
  /// row_products.h.
  [[nodiscard]] bool score(Tile<float> queries, Range rows, const Stream& k, Tile<float> scores,
                           StreamPrefetcher& prefetcher);
  [[nodiscard]] bool add_values(const WeightedSums<float>& rows, const Stream& v, StreamPrefetcher& prefetcher);

 private:
  /// How the keys or the values are stored. The format is null if row_products.h takes all their tiles.
  struct Side {
    Side(DType dtype, Instruction method);
    /// Pairs gain little on part of a tile. So it takes float32, and a short sequence keeps that accuracy.
    [[nodiscard]] HEADWISE_INLINE bool tries_integers(const Stream& tile) const {
      return method == Instruction::dot_bytes || (method == Instruction::vpmaddwd && tile.count == decode_tile_keys);
    }
    Instruction method;
    const Format* format = nullptr;
    SquareLoaders loaders{}, float_loaders{};
  };

  /// Fills the scales, the centres and `largest_`.
  void load_headers(const Format& format, const Stream& rows);
  template <class Header>
  void load_headers_as(const Format& format, const Stream& rows);

  /// The most that rounding a unit's queries moves one of the tile's scores, as a standard deviation, times
  /// block_tile_excess. Without `norms_` it takes each of the keys' integers to be as large as any can be.
  [[nodiscard]] float score_deviation(Index unit, Index keys, bool has_norms) const;
  template <Instruction Method>
  void score_with(Tile<float> queries, Range rows, const Stream& k, Tile<float> scores, bool wants_norms,
                  StreamPrefetcher& prefetcher);

  [[nodiscard]] bool has_uneven_blocks(const Stream& v) const;
  /// Fills `row_scales_`, and `scaled_weights_` with the weights divided by those. False if the tile needs float32.
  [[nodiscard]] bool scale_weights(Tile<float> weights, Index rows, Index keys);
  template <Instruction Method>
  void add_weighted(const WeightedSums<float>& rows, const Stream& v, StreamPrefetcher& prefetcher);
  /// Adds to the variances what the errors of the tile's scores do to the sums.
  void add_score_errors(const WeightedSums<float>& rows, Index blocks) const;
  void add_centres(const WeightedSums<float>& rows, Index blocks) const;

  Side keys_, values_;
  Index unit_rows_, key_blocks_;
  /// [units × blocks × rows × words]
  std::uint32_t* query_words_ = nullptr;
  /// [queries × blocks]: each block's sum and its largest magnitude. [units × blocks]: the largest among a unit's rows.
  Tile<float> query_sums_{}, query_magnitudes_{}, unit_magnitudes_{};
  /// For each unit, how far pairs may have moved the scores of its last tile, as a standard deviation. Otherwise 0.
  float* score_errors_ = nullptr;
  /// [rows × words]: the weights times one block's scales.
  std::uint32_t* weight_words_ = nullptr;
  /// What the integer 1 stands for in each row of the weights at hand.
  float* row_scales_ = nullptr;
  /// [rows × keys]
  Tile<float> scaled_weights_{};
  /// [blocks × keys], for the tile at hand. The norms are squared, and for values there is one for each channel.
  std::byte* headers_ = nullptr;
  Tile<float> scales_{}, centres_{}, norms_{};
  /// For each key, the largest magnitude of its scales, or NaN if a scale or a centre is not finite.
  float* largest_ = nullptr;
  Square* squares_ = nullptr;
};

}  // namespace headwise::cpu::HEADWISE_ISA
