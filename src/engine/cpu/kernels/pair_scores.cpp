#include "engine/cpu/kernels/pair_scores.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr Index width = panel_width<float>;

/// The root of 2³¹, less what rounding can add to the longest row.
constexpr float integer_length = 46'300;

/// Elements whose squares underflow are nothing beside this.
constexpr float smallest_unit = 0x1p-50F;

/// What the integer 1 stands for in a row. If the row is not finite it is NaN, and so are the row's scores: a query
/// that sees one is done again.
HEADWISE_INLINE Floats unit_of_row(Floats squares, Floats magnitude) {
  const Floats unit = larger_magnitude(square_root(squares) * (1 / integer_length), magnitude * (1.0F / 32'760));
  return larger_magnitude(unit, splat(smallest_unit)) + unit * 0.0F;
}

/// The largest product of a query's and a key's unit. Rounding moves a score by √(2/12)·length·product, as a standard
/// deviation, and a row's output by up to 0.7 of that.
float most_units(DType dtype) {
  const float deviation = dtype == DType::bfloat16 ? 2e-3F : 3.3e-4F;
  return deviation / (0.41F * integer_length);
}

}  // namespace

PairScores::PairScores(const ProductKind* kind, const ScannedProblem& problem, QueryBlock<float>& block,
                       Index most_rows, Index most_keys, Worker& worker)
    : kind_(kind),
      problem_(problem),
      block_(block),
      depth_(kind == nullptr ? 0 : kind->depth_of(problem.head_size)),
      queries_(worker.take<float>(most_rows * depth_)),
      spare_pairs_(take_column_pairs(kind, most_keys, problem.head_size, worker)),
      query_units_(worker.take<float>(most_rows)),
      key_units_(worker.take<float>(most_keys + lanes<float>)),
      limits_(worker.take<float>(most_rows / width)) {}

void PairScores::load_queries() {
  if (rounds()) {
    block_.load_queries();
    for (const Panel<float>& panel : block_) {
      if (panel.any.size() >= fewest_paired_keys) quantize(panel);
    }
    return;
  }
  // The queries take the scale's power of two, so that no sum overflows unless its score does.
  const auto scale = static_cast<float>(problem_.scale);
  const auto power = bits_as<float>(bits_as<std::uint32_t>(scale) & 0xff80'0000U);
  factor_ = power == 0 ? 1 : scale / power;
  block_.load_queries(power);
  for (const Panel<float>& panel : block_) {
    Pack<Packing::bfloat16>::rows(block_.queries(panel), problem_.head_size, panel.width, queries(panel));
    clear_rows(queries(panel), {ceil_div(problem_.head_size, 2), depth_}, panel.width);
  }
}

void PairScores::quantize(const Panel<float>& panel) {
  const Index size = problem_.head_size;
  Floats largest = splat(smallest_unit);
  for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
    const Tile<float> q = block_.queries(panel).from(0, lane);
    Floats squares{};
    Floats magnitude{};
    for (Index column = 0; column < size; ++column) {
      const Floats x = load(q.row(column));
      squares = multiply_add(x, x, squares);
      magnitude = larger_magnitude(magnitude, x);
    }
    const Floats unit = unit_of_row(squares, magnitude);
    store(query_units_ + panel.first + lane, unit);
    largest = unit > largest ? unit : largest;
    const Floats factor = 1.0F / unit;
    const auto integers = [&](Index column) HEADWISE_LAMBDA {
      return column < size ? multiply_add(load(q.row(column)), factor, splat(integer_rounder)) : Floats{};
    };
    for (Index pair = 0; pair < depth_; ++pair) {
      store(queries(panel).row(pair) + lane, zip<Packing::int16>(integers(2 * pair), integers(2 * pair + 1)));
    }
  }
  limits_[panel.first / width] =
      most_units(problem_.q.dtype) /
      across_lanes(largest, [](Floats a, Floats b) HEADWISE_LAMBDA { return maximum(a, b); })[0];
}

void PairScores::load_keys(const Source& k, Index count, Tile<float> spare) {
  const Index size = problem_.head_size;
  if (!rounds()) {
    keys_ = stage_bfloat16_pairs(*kind_, k, count, size, spare, spare_pairs_);
    return;
  }
  float_keys_ = spare;
  keys_ = spare_pairs_;
  for (Index key = 0; key < count; key += lanes<float>) {
    const Index rows = smaller(lanes<float>, count - key);
    const Tile<float> floats = spare.from(key);
    Transfer<float>::load_rows(k.from(key), rows, size, floats);
    const Floats unit = unit_of_row(row_squares(floats, rows, size), row_magnitudes(floats, rows, size));
    alignas(vector_bytes) float factors[lanes<float>];
    store(factors, 1.0F / unit);
    store(key_units_ + key, unit);
    Pack<Packing::int16>::columns(floats, rows, size, keys_.from(key), factors);
  }
}

bool PairScores::are_fine_enough(const Panel<float>& panel, Range keys) const {
  const float limit = limits_[panel.first / width];
  Floats coarse{};
  for (Index key = keys.begin; key < keys.end; key += lanes<float>) {
    const auto counts = lane_numbers<float>() < static_cast<float>(keys.end - key);
    coarse = (counts & (load(key_units_ + key) > limit)) ? splat(1.0F) : coarse;
  }
  return sum_of_lanes(coarse)[0] == 0;
}

void PairScores::score(const Panel<float>& panel, const Visible& visible, Index skip, Tile<float> scores,
                       Prefetcher& prefetcher, float* mod_slopes) const {
  if (rounds() && !are_fine_enough(panel, {skip, skip + visible.keys.size()})) {
    block_.score(panel, visible, float_keys_.from(skip), scores, prefetcher, mod_slopes);
    return;
  }
  for_each_step(panel, visible, [&](Range keys, Index lane) {
    run_pairs(*kind_,
              {.a = keys_.from(skip + keys.begin),
               .b = queries(panel).from(0, lane),
               .c = scores.from(keys.begin, lane),
               .rows = keys.size(),
               .depth = depth_,
               .width = panel.width - lane,
               .column_units = query_units_ + panel.first + lane,
               .row_units = key_units_ + skip + keys.begin,
               .factor = factor_},
              prefetcher);
  });
  block_.apply_options(panel, visible, scores, mod_slopes);
}

}  // namespace headwise::cpu::HEADWISE_ISA
