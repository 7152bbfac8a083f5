#include "engine/cpu/kernels/pair_values.h"

#include "engine/cpu/kernels/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr Index panel_stride = panel_width<float>;

/// A magnitude is at least √5 times its value's largest element, so the integers of a value stay below 11,585.
constexpr float integer_magnitude = 25'900;
/// The most that a row's integer terms on a tile come to, in length and in sum, less what rounding can add.
constexpr float terms_length = 32'700;
constexpr float terms_sum = 185'000;
static_assert((terms_sum + forward_tile_keys) * 11'585 < 0x1p31F);

/// Magnitudes and lengths count as at least this, so that what underflows is in doubt.
constexpr float smallest = 0x1p-60F;

/// How many times its output's length a row's terms may have. On normal values they have 1.1 to 1.3 times.
constexpr float most_cancellation = 2.6F;

struct Terms {
  Floats sum, squares;
};

/// Σ p·m and Σ (p·m)² down one vector's column. The terms p·m replace the weights.
HEADWISE_INLINE Terms sum_terms(float* weights, const float* magnitudes, Index count) {
  constexpr int step = 4;
  Floats sums[step] = {};
  Floats squares[step] = {splat(smallest * smallest), Floats{}, Floats{}, Floats{}};
  in_steps<step>(count, [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
      const Floats term = load(weights + (key + i) * panel_stride) * magnitudes[key + i];
      store(weights + (key + i) * panel_stride, term);
      sums[i] += term;
      squares[i] = multiply_add(term, term, squares[i]);
    }
  });
  return {(sums[0] + sums[1]) + (sums[2] + sums[3]), (squares[0] + squares[1]) + (squares[2] + squares[3])};
}

/// Rounds the running sums of the terms, and takes their differences. Rounding each term alone would lose a hundred
/// small ones beside a large one, all in the same direction.
HEADWISE_INLINE void round_terms(float* terms, Index pairs, Floats factor) {
  constexpr int step = 2;
  Floats sums[step][2] = {};
  Words before[step];
  HEADWISE_UNROLL for (Words& word : before) word = bits_as<Words>(splat(integer_rounder));
  in_steps<step>(pairs, [&]<int Count>(Constant<Count>, Index pair) HEADWISE_LAMBDA {
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
      Words rounded[2];
      HEADWISE_UNROLL for (int half = 0; half < 2; ++half) {
        sums[i][half] = multiply_add(load(terms + (2 * (pair + i) + half) * panel_stride), factor, sums[i][half]);
        rounded[half] = bits_as<Words>(sums[i][half] + integer_rounder);
      }
      // Both differences are below 2¹⁵ and not negative, so one subtraction gives the pair.
      const Words now = rounded[0] + (rounded[1] << 16U);
      store(terms + (pair + i) * panel_stride, bits_as<Floats>(now - before[i]));
      before[i] = now;
    }
  });
}

}  // namespace

PairValues::PairValues(const ProductKind* kind, const ScannedProblem& problem, const QueryBlock<float>& block,
                       Index most_rows, Worker& worker)
    : kind_(kind),
      block_(block),
      size_(problem.value_size),
      drops_(problem.dropout.active),
      values_(kind, forward_tile_keys, size_, worker),
      magnitudes_(worker.take<float>(forward_tile_keys + lanes<float>)),
      squares_(worker.take<float>(most_rows)),
      tile_squares_(worker.take<float>(panel_stride)) {}

void PairValues::load_values(const Source& v, Range tile, Tile<float> spare) {
  first_key_ = tile.begin - lead_of(tile.begin);
  // A vector's count of values at a time, which stay in the level-1 cache.
  for_each_tile(tile, lanes<float>, [&](Range keys) {
    Transfer<float>::load_rows(v.from(keys.begin - tile.begin), keys.size(), size_, spare);
    const Floats largest = row_magnitudes(spare, keys.size(), size_);
    const Floats squares = multiply_add(4.0F * largest, largest, row_squares(spare, keys.size(), size_));
    const Floats magnitudes = larger_magnitude(square_root(squares), splat(smallest));
    store(magnitudes_ + (keys.begin - first_key_), magnitudes);
    // A value that is not finite tells through its magnitude alone. It must not reach the other key of its pair.
    for (Index key = sum_of_lanes(magnitudes * 0.0F)[0] == 0 ? keys.size() : 0; key < keys.size(); ++key) {
      if (!__builtin_isfinite(magnitudes[key])) __builtin_memset(spare.row(key), 0, size_ * sizeof(float));
    }
    const Index lead = keys.begin % 2;
    const Tile<float> pairs = values_.room_from(keys.begin - first_key_);
    if (kind_->packing == Packing::int16) {
      alignas(vector_bytes) float factors[lanes<float>];
      store(factors, integer_magnitude / magnitudes);
      Pack<Packing::int16>::rows(spare, keys.size(), size_, pairs, lead, factors);
    } else {
      Pack<Packing::bfloat16>::rows(spare, keys.size(), size_, pairs, lead);
    }
    return true;
  });
  values_.finish({tile.begin - first_key_, tile.end - first_key_});
}

template <bool Drops>
Floats PairValues::weigh_as(Index row, Range keys, Index lane, float* scores, Floats shift) {
  const Index lead = lead_of(keys.begin);
  const float* magnitudes = magnitudes_ + (keys.begin - first_key_);
  Floats sum{};
  Floats squares = splat(smallest * smallest);
  const auto take = [&]<int Count>(Constant<Count>, Index key, Floats* weights) HEADWISE_LAMBDA {
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) weights[i] = load(scores + (key + i) * panel_stride) - shift;
    exponentials_by_scaling<Count>(weights);
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i, ++key) {
      sum += weights[i];
      if constexpr (Drops) weights[i] = block_.kept(row, keys.begin + key) ? weights[i] : Floats{};
      const Floats term = weights[i] * magnitudes[key];
      squares = multiply_add(term, term, squares);
    }
  };
  float* pair = scores - lead * panel_stride + lead / 2 * panel_stride;
  // A NaN that this loses is still in the sum.
  const auto put = [&](Floats even, Floats odd) HEADWISE_LAMBDA {
    store(pair, zip_rounded(even, odd));
    pair += panel_stride;
  };
  const Index count = keys.size();
  Floats weights[4];
  Index key = smaller(lead % 2, count);
  if (key > 0) {
    take(Constant<1>{}, 0, weights);
    put(Floats{}, weights[0]);
  }
  for (; key + 4 <= count; key += 4) {
    take(Constant<4>{}, key, weights);
    put(weights[0], weights[1]);
    put(weights[2], weights[3]);
  }
  for (; key < count; key += 2) {
    take(Constant<1>{}, key, weights);
    weights[1] = Floats{};
    if (key + 1 < count) take(Constant<1>{}, key + 1, weights + 1);
    put(weights[0], weights[1]);
  }
  store(tile_squares_ + lane, squares);
  return sum;
}

Floats PairValues::weigh(const Panel<float>& panel, const Visible& visible, Index lane, float* scores, Floats shift) {
  Floats sum{};
  if constexpr (has_bfloat16_pairs) {
    const Range keys{visible.keys.begin, visible.keys.begin + visible.counts[lane / lanes<float>]};
    const Index row = panel.first + lane;
    sum = drops_ ? weigh_as<true>(row, keys, lane, scores, shift) : weigh_as<false>(row, keys, lane, scores, shift);
    const Index lead = lead_of(keys.begin);
    const Tile<float> pairs{scores - lead * panel_stride, panel_stride};
    const Index filled = keys.empty() ? 0 : ceil_div(lead + keys.size(), 2);
    clear_rows(pairs, {0, lead / 2}, lanes<float>);
    clear_rows(pairs, {filled, kind_->depth_of(lead + visible.keys.size())}, lanes<float>);
  }
  return sum;
}

void PairValues::round_weights(const Visible& visible, Index lane, float* weights, float* units) {
  const Index lead = lead_of(visible.keys.begin);
  const Index count = visible.counts[lane / lanes<float>];
  const Index pairs = ceil_div(lead + count, 2);
  float* padded = weights - lead * panel_stride;
  if (lead != 0) store(padded, Floats{});
  if (2 * pairs > lead + count) store(weights + count * panel_stride, Floats{});
  const Terms terms = sum_terms(weights, magnitudes_ + (visible.keys.begin - first_key_), count);
  const Floats unit = maximum(square_root(terms.squares) * (1 / terms_length), terms.sum * (1 / terms_sum));
  round_terms(padded, pairs, 1.0F / unit);
  store(units, unit * (1 / integer_magnitude));
  store(tile_squares_ + lane, terms.squares);
}

void PairValues::multiply(const Panel<float>& panel, const Visible& visible, Product<float> product,
                          Prefetcher& prefetcher) {
  const Index lead = lead_of(visible.keys.begin);
  alignas(vector_bytes) float units[panel_stride];
  Index stairs[tile_vectors] = {};
  for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
    stairs[lane / lanes<float>] = kind_->depth_of(lead + visible.counts[lane / lanes<float>]);
    if (!weighs()) round_weights(visible, lane, product.b.data + lane, units + lane);
    float* total = squares_ + panel.first + lane;
    const Floats squares = load(tile_squares_ + lane);
    const Floats rescale = load(product.row + lane);
    store(total, product.update == Update::overwrite ? squares : multiply_add(load(total) * rescale, rescale, squares));
  }
  product.b = product.b.from(-lead);
  product.depth = stairs[panel.width / lanes<float> - 1];
  product.stairs = stairs[0] < product.depth ? stairs : nullptr;
  product.column_units = units;
  values_.multiply(visible.keys.begin - lead - first_key_, product, prefetcher);
}

Vec<std::int32_t> PairValues::trusted(Index row, Tile<float> outputs) const {
  Floats sums[4] = {};
  in_steps<4>(size_, [&]<int Count>(Constant<Count>, Index column) HEADWISE_LAMBDA {
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
      sums[i] = multiply_add(load(outputs.row(column + i)), load(outputs.row(column + i)), sums[i]);
    }
  });
  const Floats output = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  // Infinite terms fail this too: their difference from anything is infinite or NaN.
  return load(squares_ + row) - output * (most_cancellation * most_cancellation) <= 0.0F;
}

}  // namespace headwise::cpu::HEADWISE_ISA
