// The forward products on 16-bit integers. Each row of an operand has its own scale: what the integer 1 stands for.
#pragma once

#include "engine/cpu/kernels/products/float.h"
#include "engine/cpu/kernels/products/packed_scores.h"
#include "engine/cpu/kernels/products/packed_values.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Each row of q and k is scaled to a norm of about 2^15.5, so that by Cauchy and Schwarz no sum passes 2³¹. A score is
/// then off by about 9e-6·‖scale·q‖·‖k‖, and where that is too much the tile takes the float32 product. That is settled
/// for each panel from the keys that it may see, so it does not depend on the block.
class Int16Scores final : public PackedScores {
 public:
  Int16Scores(const PolicyContext<float>& context, const ProductKind& kind)
      : PackedScores(context, kind),
        exact_(context),
        max_key_scales_(context.worker.take<float>(context.max_rows / width)) {
    query_scales_ = context.worker.take<float>(context.max_rows);
    key_scales_ = context.worker.take<float>(context.max_keys + lanes<float>);
  }

  void load_queries() override {
    block_.load_queries();
    for (const Panel<float>& panel : block_) {
      if (panel.any.size() >= min_packed_keys) quantize_queries(panel);
    }
  }

  Tile<float> load_keys(const Source& k, Index count, Tile<float> scratch, Walk /*walk*/) override {
    const Index size = problem_.head_size;
    for (Index key = 0; key < count; key += lanes<float>) {
      const Index rows = smaller(lanes<float>, count - key);
      const Tile<float> floats = scratch.from(key);
      Transfer<float>::load_rows(k.from(key), rows, size, floats);
      const Floats scale = scale_of_rows(row_squares(floats, rows, size), row_magnitudes(floats, rows, size));
      alignas(vector_bytes) float factors[lanes<float>];
      store(factors, 1.0F / scale);
      store(key_scales_ + key, scale);
      Pack<Packing::int16>::columns(floats, rows, size, keys_.from(key), factors);
    }
    return float_keys_ = scratch;
  }

  void score(const Panel<float>& panel, const Visible& visible, Index skip, Tile<float> scores, Prefetcher& prefetcher,
             float* mod_derivatives) const override {
    if (are_accurate(panel, {skip, skip + visible.keys.size()})) {
      PackedScores::score(panel, visible, skip, scores, prefetcher, mod_derivatives);
    } else {
      block_.score(panel, visible, float_keys_.from(skip), scores, prefetcher, mod_derivatives);
    }
  }

  ScoreProduct& exact() override { return exact_; }

 private:
  static constexpr Index width = panel_width<float>;
  /// The root of 2³¹, less what rounding can add to the longest row.
  static constexpr float integer_norm = 46'300;
  /// Elements whose squares underflow are nothing beside this.
  static constexpr float min_scale = 0x1p-50F;

  /// From each row's sum of squares and largest absolute value. For a row that is not finite it is NaN, and so are the
  /// row's scores: a query that sees one is computed again.
  HEADWISE_INLINE static Floats scale_of_rows(Floats squares, Floats magnitude) {
    const Floats scale = larger_magnitude(square_root(squares) * (1 / integer_norm), magnitude * (1.0F / 32'760));
    return larger_magnitude(scale, splat(min_scale)) + scale * 0.0F;
  }

  /// Packs the block's float queries of this panel, and works out how large a key's scale may be beside theirs.
  void quantize_queries(const Panel<float>& panel) {
    const Index size = problem_.head_size;
    Floats largest = splat(min_scale);
    for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
      const Tile<float> q = block_.queries(panel).from(0, lane);
      Floats squares{};
      Floats magnitude{};
      for (Index column = 0; column < size; ++column) {
        const Floats x = load(q.row(column));
        squares = multiply_add(x, x, squares);
        magnitude = larger_magnitude(magnitude, x);
      }
      const Floats scale = scale_of_rows(squares, magnitude);
      store(query_scales_ + panel.first + lane, scale);
      largest = scale > largest ? scale : largest;
      const Floats factor = 1.0F / scale;
      const auto integers = [&](Index column) HEADWISE_LAMBDA {
        return column < size ? multiply_add(load(q.row(column)), factor, splat(integer_rounder)) : Floats{};
      };
      for (Index pair = 0; pair < depth_; ++pair) {
        store(queries(panel).row(pair) + lane, zip<Packing::int16>(integers(2 * pair), integers(2 * pair + 1)));
      }
    }
    // As a standard deviation, rounding moves a score by √(2/12)·integer_norm times the two scales, and a row's output
    // by up to 0.7 of that.
    const float deviation = problem_.q.dtype == DType::bfloat16 ? 2e-3F : max_deviation;
    max_key_scales_[panel.first / width] = deviation / (0.41F * integer_norm) / maximum_of_lanes(largest)[0];
  }

  /// Whether integer scores of these keys, counted from the tile's first, are close enough for all the panel's rows.
  [[nodiscard]] bool are_accurate(const Panel<float>& panel, Range keys) const {
    const float limit = max_key_scales_[panel.first / width];
    Floats coarse{};
    for (Index key = keys.begin; key < keys.end; key += lanes<float>) {
      const auto counts = lane_numbers<float>() < static_cast<float>(keys.end - key);
      coarse = (counts & (load(key_scales_ + key) > limit)) ? splat(1.0F) : coarse;
    }
    return sum_of_lanes(coarse)[0] == 0;
  }

  FloatScores<float> exact_;
  Tile<float> float_keys_{};
  /// For each panel.
  float* max_key_scales_;
};

/// Each value is scaled by its own magnitude m, so that a large one costs no digits to rows that cannot see it. The
/// weights take m over, and a row's terms p·m on a tile are scaled so that no sum passes 2³¹.
class Int16Values final : public PackedValues {
 public:
  Int16Values(const PolicyContext<float>& context, const ProductKind& kind)
      : PackedValues(context, kind, max_rounded_score) {}

  /// A row's scale needs all its weights, so they stay floats until the product.
  Floats exponentiate(const Panel<float>& panel, const Visible& visible, Index lane, float* scores,
                      Floats shift) override {
    return exponentiate_in_place(block_, panel, visible, lane, scores, shift);
  }

  void add_values(const Panel<float>& panel, const Visible& visible, Product<float>& product,
                  Prefetcher& prefetcher) override {
    alignas(vector_bytes) float scales[width];
    for (Index lane = 0; lane < panel.width; lane += lanes<float>)
      store(scales + lane, quantize_weights(visible, lane, product.b.data + lane));
    product.column_scales = scales;
    PackedValues::add_values(panel, visible, product, prefetcher);
  }

 private:
  /// A magnitude is at least √5 times its value's largest element, so the integers of a value stay below 11,585.
  static constexpr float integer_magnitude = 25'900;
  /// The most that a row's integer terms on a tile come to, in norm and in sum, less what rounding can add.
  static constexpr float terms_norm = 32'700;
  static constexpr float terms_sum = 185'000;
  static_assert((terms_sum + forward_tile_keys) * 11'585 < 0x1p31F);

  void pack(Tile<float> values, Index count, Tile<float> packed, Index lead, Floats magnitudes) const override {
    alignas(vector_bytes) float factors[lanes<float>];
    store(factors, integer_magnitude / magnitudes);
    Pack<Packing::int16>::rows(values, count, size_, packed, lead, factors);
  }

  /// Replaces the weights of the vector of rows from `lane` on with their terms p·m as packed integers, and returns the
  /// scales of the product's sums.
  Floats quantize_weights(const Visible& visible, Index lane, float* weights) {
    const Index lead = lead_of(visible.keys.begin);
    const Index count = visible.counts[lane / lanes<float>];
    const Index depth = ceil_div(lead + count, 2);
    float* padded = weights - lead * width;
    if (lead != 0) store(padded, Floats{});
    if (2 * depth > lead + count) store(weights + count * width, Floats{});
    const float* magnitudes = magnitudes_from(visible.keys.begin);
    Floats sums[4] = {};
    Floats squares[4] = {splat(min_norm * min_norm), Floats{}, Floats{}, Floats{}};
    in_steps<4>(count, [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
        const Floats term = load(weights + (key + i) * width) * magnitudes[key + i];
        store(weights + (key + i) * width, term);
        sums[i] += term;
        squares[i] = multiply_add(term, term, squares[i]);
      }
    });
    const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const Floats square = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    const Floats scale = maximum(square_root(square) * (1 / terms_norm), sum * (1 / terms_sum));
    round_terms(padded, depth, 1.0F / scale);
    store(tile_squares_ + lane, square);
    return scale * (1 / integer_magnitude);
  }

  /// Rounds the running sums of the terms, and takes their differences. Rounding each term alone would lose a hundred
  /// small ones beside a large one, all in the same direction.
  HEADWISE_INLINE static void round_terms(float* terms, Index depth, Floats factor) {
    constexpr int step = 2;
    Floats sums[step][2] = {};
    Words before[step];
    HEADWISE_UNROLL for (Words& word : before) word = bits_as<Words>(splat(integer_rounder));
    in_steps<step>(depth, [&]<int Count>(Constant<Count>, Index pair) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
        Words rounded[2];
        HEADWISE_UNROLL for (int half = 0; half < 2; ++half) {
          sums[i][half] = multiply_add(load(terms + (2 * (pair + i) + half) * width), factor, sums[i][half]);
          rounded[half] = bits_as<Words>(sums[i][half] + integer_rounder);
        }
        // Both differences are below 2¹⁵ and not negative, so one subtraction gives the pair.
        const Words now = rounded[0] + (rounded[1] << 16U);
        store(terms + (pair + i) * width, bits_as<Floats>(now - before[i]));
        before[i] = now;
      }
    });
  }
};

}  // namespace headwise::cpu::HEADWISE_ISA
