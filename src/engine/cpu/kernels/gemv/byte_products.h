// The two products of few_rows.h on quantized blocks, whose integers are multiplied as the bytes that they are.
//
// The other operand, a query or a tile's weights, is scaled to integers of 22 or 23 bits, and each of those is cut into
// three digits of a byte. An instruction takes four times as many bytes as floats, so three such products cost less
// than one in float32, and no key or value is widened. The sums are exact. The only error is in the scaling, which
// rounds each number to about 2⁻²³ of the largest beside it.
#pragma once

#include "engine/cpu/kernels/gemv/row_products.h"

namespace headwise::cpu::HEADWISE_ISA {

inline constexpr bool has_byte_products = product_kind<Instruction::vpdpwssd>.takes_bytes;

/// Each product returns false for a tile that needs float32, and then leaves the sums and the prefetcher as they were.
class ByteProducts {
 public:
  /// The rest is defined only where `has_byte_products`.
  explicit ByteProducts(const ScannedProblem& problem) : problem_(problem) {}

  void allocate(Index max_rows, Worker& worker);
  /// Cuts query number `row` into digits.
  void load_query(Index row, const float* query);

  /// scores[i][key] = query[rows.begin + i]·k[key]
  [[nodiscard]] bool score(Range rows, const Stream& k, Tile<float> scores, StreamPrefetcher& prefetcher);
  /// sums[row] = rescale[row]·sums[row] + Σ weights[row][key]·v[key], for weights that are not negative.
  [[nodiscard]] bool add_weighted(Tile<float> weights, Index rows, const Stream& v, const float* rescale,
                                  Tile<float> sums, StreamPrefetcher& prefetcher);

 private:
  template <class Format>
  bool score_as(Range rows, const Stream& k, Tile<float> scores, StreamPrefetcher& prefetcher);
  template <class Format>
  bool add_weighted_as(Tile<float> weights, Index rows, const Stream& v, const float* rescale, Tile<float> sums,
                       StreamPrefetcher& prefetcher);

  const ScannedProblem& problem_;
  /// Whether keys and values take these products at all.
  bool takes_keys_ = false, takes_values_ = false;
  /// [units × blocks × rows × words]
  std::uint32_t* query_digits_ = nullptr;
  /// What the integer 1 stands for in each row.
  float *query_scales_ = nullptr, *weight_scales_ = nullptr;
  /// [rows × keys]: the weights, divided by their scales.
  float* weights_ = nullptr;
  /// [blocks × keys]: the scales of the keys or values at hand.
  std::uint16_t* block_scales_ = nullptr;
};

}  // namespace headwise::cpu::HEADWISE_ISA
