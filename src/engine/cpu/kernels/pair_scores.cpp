#include "engine/cpu/kernels/pair_scores.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr Index width = panel_width<float>;

/// The root of 2³¹, less what rounding can add to the longest row.
constexpr float integer_length = 46'300;

/// Elements whose squares underflow are nothing beside this.
constexpr float smallest_unit = 0x1p-50F;

/// What the integer 1 stands for in a row or, for split numbers, a bound on its 4-norm. If the row is not finite it is
/// NaN, and so are the row's scores: a query that sees one is done again.
HEADWISE_INLINE Floats unit_of_row(Packing packing, Floats squares, Floats magnitude) {
  const Floats length = square_root(squares);
  const Floats unit = packing == Packing::split
                          ? square_root(larger_magnitude(length, magnitude) * magnitude)
                          : larger_magnitude(length * (1 / integer_length), magnitude * (1.0F / 32'760));
  return larger_magnitude(unit, splat(smallest_unit)) + unit * 0.0F;
}

/// What a row is multiplied by before it is rounded.
HEADWISE_INLINE Floats factor_for(Packing packing, Floats unit) {
  return packing == Packing::split ? unit * 0.0F + 1.0F : 1.0F / unit;
}

/// The largest product of a query's and a key's unit. Rounding to integers moves a score by √(2/12)·length·product, as
/// a standard deviation, and a row's output by up to 0.7 of that.
float most_units(Packing packing, DType dtype) {
  const float deviation = dtype == DType::bfloat16 ? 2e-3F : 3.3e-4F;
  return deviation / (packing == Packing::split ? 6e-6F : 0.41F * integer_length);
}

}  // namespace

PairScores::PairScores(const ProductKind* kind, const ScannedProblem& problem, QueryBlock<float>& block,
                       Index most_rows, Index most_keys, Worker& worker)
    : kind_(kind),
      problem_(problem),
      block_(block),
      spare_pairs_(take_column_pairs(kind, most_keys, problem.head_size, worker)),
      query_units_(worker.take<float>(most_rows)),
      key_units_(worker.take<float>(most_keys + lanes<float>)),
      limits_(worker.take<float>(most_rows / width)) {
  if (kind == nullptr) return;
  depth_ = kind->depth_of(problem.head_size);
  queries_ = worker.take<float>(most_rows * depth_ * kind->parts());
}

void PairScores::load_queries() {
  if (rounds()) {
    block_.load_queries();
    for (const Panel<float>& panel : block_) {
      if (panel.any.size() >= fewest_paired_keys) round_queries(panel);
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
    pad_queries(panel);
  }
}

void PairScores::pad_queries(const Panel<float>& panel) {
  clear_rows(queries(panel), {ceil_div(problem_.head_size, 2) * kind_->parts(), depth_ * kind_->parts()}, panel.width);
}

void PairScores::round_queries(const Panel<float>& panel) {
  const Packing packing = kind_->packing;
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
    const Floats unit = unit_of_row(packing, squares, magnitude);
    store(query_units_ + panel.first + lane, unit);
    largest = unit > largest ? unit : largest;
    const Floats factor = factor_for(packing, unit);
    if (packing == Packing::split) {
      const Tile<float> pairs = queries(panel).from(0, lane);
      for (Index column = 0; column < size; ++column) store(pairs.row(column), load(q.row(column)) * factor);
      Pack<Packing::split>::rows(pairs, size, lanes<float>, pairs);
      continue;
    }
    const auto integers = [&](Index column) HEADWISE_LAMBDA {
      return column < size ? multiply_add(load(q.row(column)), factor, splat(integer_rounder)) : Floats{};
    };
    for (Index pair = 0; pair < depth_; ++pair) {
      store(queries(panel).row(pair) + lane, zip<Packing::int16>(integers(2 * pair), integers(2 * pair + 1)));
    }
  }
  pad_queries(panel);
  limits_[panel.first / width] =
      most_units(packing, problem_.q.dtype) /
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
    const Floats unit =
        unit_of_row(kind_->packing, row_squares(floats, rows, size), row_magnitudes(floats, rows, size));
    alignas(vector_bytes) float factors[lanes<float>];
    store(factors, factor_for(kind_->packing, unit));
    store(key_units_ + key, unit);
    const auto pack = kind_->packing == Packing::split ? Pack<Packing::split>::columns : Pack<Packing::int16>::columns;
    pack(floats, rows, size, keys_.from(key), factors);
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
