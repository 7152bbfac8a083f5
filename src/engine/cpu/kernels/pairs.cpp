#include "engine/cpu/kernels/pairs.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr Index step = lanes<float>;

template <Packing Pairs>
HEADWISE_INLINE Floats factor_of(const float* factors, Index row) {
  return Pairs == Packing::int16 ? splat(factors[row]) : Floats{};
}

template <Packing Pairs>
HEADWISE_INLINE Floats prepared(const float* source, Floats factor) {
  return Pairs == Packing::int16 ? multiply_add(load(source), factor, splat(integer_rounder)) : load(source);
}

template <class Add, class Join>
HEADWISE_INLINE Floats reduce_rows(Tile<float> source, Index rows, Index columns, const Add& add, Join /*join*/) {
  Floats totals[step] = {};
  for (Index column = 0; column < columns; column += step) {
    const float* from = source.data + column;
    HEADWISE_UNROLL for (Index i = 0; i < step; ++i) {
      totals[i] = add(totals[i], load(from));
      from += i + 1 < rows ? source.stride : 0;
    }
  }
  return sum_each<float, 1, Join>(totals);
}

}  // namespace

template <Packing Pairs>
void Pack<Pairs>::columns(Tile<float> source, Index rows, Index columns, Tile<float> pairs, const float* factors) {
  for (Index row = 0; row < rows; ++row) {
    const Floats factor = factor_of<Pairs>(factors, row);
    const float* from = source.row(row);
    float* to = pairs.row(row);
    Index left = columns;
    for (; left > step; left -= 2 * step, from += 2 * step, to += step) {
      store(to, concatenate<Pairs>(prepared<Pairs>(from, factor), prepared<Pairs>(from + step, factor)));
    }
    if (left > 0) store(to, concatenate<Pairs>(prepared<Pairs>(from, factor), Floats{}));
  }
}

template <Packing Pairs>
void Pack<Pairs>::rows(Tile<float> source, Index rows, Index columns, Tile<float> pairs, Index lead,
                       const float* factors) {
  const auto pack = [&](Index row, auto has_even, auto has_odd) HEADWISE_LAMBDA {
    const Floats even_factor = has_even ? factor_of<Pairs>(factors, row) : Floats{};
    const Floats odd_factor = has_odd ? factor_of<Pairs>(factors, row + 1) : Floats{};
    for (Index column = 0; column < columns; column += step) {
      store(pairs.row((row + lead) / 2) + column,
            zip<Pairs>(has_even ? prepared<Pairs>(source.row(row) + column, even_factor) : Floats{},
                       has_odd ? prepared<Pairs>(source.row(row + 1) + column, odd_factor) : Floats{}));
    }
  };
  if (rows == 0) return;
  if (lead != 0) pack(-1, std::false_type{}, std::true_type{});
  for (Index row = lead; row + 1 < rows; row += 2) pack(row, std::true_type{}, std::true_type{});
  if ((lead + rows) % 2 != 0) pack(rows - 1, std::true_type{}, std::false_type{});
}

Tile<float> stage_bfloat16_pairs(const ProductKind& kind, const Source& source, Index rows, Index columns,
                                 Tile<float> spare, Tile<float> pairs) {
  if (source.layout().column_stride == 2 && columns % 2 == 0) {
    const auto words = [](const Strided& run) {
      return Strided{run.data, DType::float32, run.row_stride, sizeof(float)};
    };
    if (const Strided run = source.only_run(rows); run.data != nullptr && !kind.is_amx())
      return Transfer<float>::stage(words(run), rows, columns / 2, pairs, Walk::along_rows);
    source.for_each_run(rows, [&](const Strided& run, Range own) {
      Transfer<float>::load_rows(words(run), own.size(), columns / 2, pairs.from(own.begin));
    });
    return pairs;
  }
  for (Index row = 0; row < rows; row += step) {
    Transfer<float>::load_rows(source.from(row), smaller(step, rows - row), columns, spare);
    Pack<Packing::bfloat16>::columns(spare, smaller(step, rows - row), columns, pairs.from(row));
  }
  return pairs;
}

Floats row_magnitudes(Tile<float> source, Index rows, Index columns) {
  const auto join = [](Floats a, Floats b) HEADWISE_LAMBDA { return larger_magnitude(a, b); };
  return reduce_rows(source, rows, columns, join, join);
}

Floats row_squares(Tile<float> source, Index rows, Index columns) {
  return reduce_rows(
      source, rows, columns, [](Floats sum, Floats x) HEADWISE_LAMBDA { return multiply_add(x, x, sum); }, Plus{});
}

template struct Pack<Packing::int16>;
template struct Pack<Packing::bfloat16>;

}  // namespace headwise::cpu::HEADWISE_ISA
