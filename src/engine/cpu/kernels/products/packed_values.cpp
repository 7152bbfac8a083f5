#include "engine/cpu/kernels/products/packed_values.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

/// How many times its output's norm a row's terms may have. On normal values they have 1.1 to 1.3 times.
constexpr float max_cancellation = 2.6F;
/// A row's sample is the first run of so many keys that it may see and that begins at a multiple of this.
constexpr Index sample_keys = 64;

/// m² of values with these sums of squares, and these largest elements.
HEADWISE_INLINE Floats squared_magnitudes(Floats squares, Floats largest) {
  return multiply_add(4.0F * largest, largest, squares);
}

}  // namespace

PackedValues::PackedValues(const PolicyContext<float>& context, const ProductKind& kind, float max_score)
    : kind_(kind),
      block_(context.block),
      size_(context.problem.value_size),
      tile_squares_(context.worker.take<float>(width)),
      problem_(context.problem),
      max_score_(max_score),
      values_(kind, forward_tile_keys, size_, context.worker),
      magnitudes_(context.worker.take<float>(forward_tile_keys + lanes<float>)),
      squares_(context.worker.take<float>(context.max_rows)) {}

std::uint64_t PackedValues::accepted_rows(const Panel<float>& panel, Tile<float> scratch) {
  if (panel.first == 0) sampled_key_ = -1;
  if (panel.any.size() < min_packed_keys) return 0;
  std::uint64_t accepted = panel.all_rows();
  for (Index lane = 0; lane < panel.count; ++lane) {
    const Row& row = panel.rows[lane];
    const Index first = round_up(row.keys.begin, sample_keys);
    if (first + sample_keys > row.keys.end) continue;
    if (first != sampled_key_) sample_cancels_ = forecasts_cancellation(first, scratch);
    sampled_key_ = first;
    if (sample_cancels_) {
      // Values that are hidden from a row must have no say in its bits.
      if (block_.sees_plainly(row, {first, first + sample_keys}))
        accepted ^= std::uint64_t{1} << static_cast<unsigned>(lane);
    } else if (covers(panel.all, {first, first + sample_keys}) && panel.any.begin > first - sample_keys) {
      break;  // All the rows have this sample.
    }
  }
  return accepted;
}

/// Each four neighbouring values stand for a row's terms. Flagged rows cost more than the others gain once they are
/// about a quarter of all. The sample is small, and to miss that costs more than a false alarm, so an eighth of it is
/// enough.
bool PackedValues::forecasts_cancellation(Index first, Tile<float> scratch) const {
  constexpr Index part = 16;
  constexpr Index terms = 4;
  // Σ m² is about 1.5 times Σ ‖v‖² for normal values, and 5 times where one channel dwarfs the rest.
  constexpr float ordinary_ratio = 2.5F;
  const Source v = values_of(problem_, block_.unit()).from(first);
  Index flagged = 0;
  for (Index key = 0; key < sample_keys; key += part) {
    Transfer<float>::load_rows(v.from(key), part, size_, scratch);
    float squares[part];
    Floats excess{};
    for (Index row = 0; row < part; row += lanes<float>) {
      const Floats norms = row_squares(scratch.from(row), lanes<float>, size_);
      store(squares + row, squared_magnitudes(norms, row_magnitudes(scratch.from(row), lanes<float>, size_)));
      excess += load(squares + row) - ordinary_ratio * norms;
    }
    for (Index row = 0; row < part; row += terms) {
      Floats output{};
      for (Index column = 0; column < size_; column += lanes<float>) {
        Floats sum{};
        HEADWISE_UNROLL for (Index i = 0; i < terms; ++i) sum += load(scratch.row(row + i) + column);
        output = multiply_add(sum, sum, output);
      }
      const float total = (squares[row] + squares[row + 1]) + (squares[row + 2] + squares[row + 3]);
      flagged += total < sum_of_lanes(output)[0] * (max_cancellation * max_cancellation) ? 0 : 1;
    }
    // Ordinary values are told by their first part, which keeps the forecast cheap.
    if (key == 0 && flagged == 0 && sum_of_lanes(excess)[0] < 0) return false;
  }
  return 8 * flagged >= sample_keys / terms;
}

void PackedValues::load_values(const Source& v, Range tile, Tile<float> scratch) {
  first_key_ = tile.begin - lead_of(tile.begin);
  is_finite_ = true;
  // A vector's count of values at a time, which stay in the level-1 cache.
  for_each_tile(tile, lanes<float>, [&](Range keys) {
    Transfer<float>::load_rows(v.from(keys.begin - tile.begin), keys.size(), size_, scratch);
    const Floats largest = row_magnitudes(scratch, keys.size(), size_);
    const Floats squares = squared_magnitudes(row_squares(scratch, keys.size(), size_), largest);
    // Equal values must not get equal integers, or their rounding errors would add up.
    const Floats spread = (dither(keys.begin) + 32.5F) * (1.0F / 32);
    const Floats magnitudes = larger_magnitude(square_root(squares) * spread, splat(min_norm));
    store(magnitudes_ + (keys.begin - first_key_), magnitudes);
    // A value that is not finite tells through its magnitude alone. It must not reach the other key of its pair.
    is_finite_ &= sum_of_lanes(magnitudes * 0.0F)[0] == 0;
    for (Index key = 0; !is_finite_ && key < keys.size(); ++key) {
      if (!__builtin_isfinite(magnitudes[key])) __builtin_memset(scratch.row(key), 0, size_ * sizeof(float));
    }
    pack(scratch, keys.size(), values_.room_from(keys.begin - first_key_), keys.begin % 2, magnitudes);
    return true;
  });
  values_.finish({tile.begin - first_key_, tile.end - first_key_});
}

void PackedValues::add_values(const Panel<float>& panel, const Visible& visible, Product<float>& product,
                              Prefetcher& prefetcher) {
  const Index lead = lead_of(visible.keys.begin);
  Index stairs[tile_vectors] = {};
  for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
    stairs[lane / lanes<float>] = kind_.depth_of(lead + visible.counts[lane / lanes<float>]);
    float* total = squares_ + panel.first + lane;
    const Floats squares = load(tile_squares_ + lane);
    const Floats rescale = load(product.row + lane);
    store(total, product.update == Update::overwrite ? squares : multiply_add(load(total) * rescale, rescale, squares));
  }
  product.b = product.b.from(-lead);
  product.depth = stairs[panel.width / lanes<float> - 1];
  product.stairs = stairs[0] < product.depth ? stairs : nullptr;
  values_.multiply(visible.keys.begin - lead - first_key_, product, prefetcher);
}

std::uint64_t PackedValues::flag_inaccurate_rows(const Panel<float>& panel, Tile<float> outputs, const float* row_max,
                                                 const float* row_sum) const {
  std::uint64_t flags = 0;
  for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
    Floats sums[4] = {};
    in_steps<4>(size_, [&]<int Count>(Constant<Count>, Index column) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
        const Floats output = load(outputs.row(column + i) + lane);
        sums[i] = multiply_add(output, output, sums[i]);
      }
    });
    const Floats allowed = ((sums[0] + sums[1]) + (sums[2] + sums[3])) * (max_cancellation * max_cancellation);
    // Infinite terms fail this too: their difference from anything is infinite or NaN.
    const auto is_accurate = (load(row_sum + lane) == 0.0F) | ((load(squares_ + panel.first + lane) - allowed <= 0.0F) &
                                                               (absolute(load(row_max + lane)) < max_score_));
    for (Index i = 0; i < smaller(lanes<float>, panel.count - lane); ++i)
      flags |= std::uint64_t{is_accurate[i] == 0} << static_cast<unsigned>(lane + i);
  }
  return flags;
}

// It is a little on the low side, so that a row that has passed the check above also passes the merge's, if it has
// keys in no other split. Padding would otherwise have a say in its bits.
float PackedValues::variance(Index row) const {
  constexpr float deviation = 0.99F * max_deviation / max_cancellation;
  return squares_[row] * (deviation * deviation);
}

}  // namespace headwise::cpu::HEADWISE_ISA
