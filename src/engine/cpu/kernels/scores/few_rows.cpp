#include "engine/cpu/kernels/scores/few_rows.h"

#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
FewRows<T>::FewRows(const ScannedProblem& problem, const BlockMethods& methods, Index max_rows, Worker& worker)
    : problem_(problem),
      queries_(take_rows<T>(worker, max_rows, problem.head_size)),
      options_(take_rows<T>(worker, 1, decode_tile_keys)),
      scratch_(take_rows<T>(worker, decode_tile_keys, larger(problem.head_size, problem.value_size))),
      blocks_(problem, methods, max_rows, worker) {}

template <class T>
void FewRows<T>::load_query(Index entry, const Row& row, Index index) {
  T* query = queries_.row(index);
  Transfer<T>::load_rows(matrix_of(problem_, problem_.q, entry, row.head).from(row.query), 1, problem_.head_size,
                         {query, 0});
  for (Index column = 0; column < problem_.head_size; column += lanes<T>) {
    store(query + column, load(query + column) * static_cast<T>(problem_.scale));
  }
  if constexpr (reads_blocks) blocks_.load_query(index, query);
}

template <class T>
void FewRows<T>::score(Range rows, const Stream& k, Tile<T> scores, StreamPrefetcher& prefetcher) {
  if constexpr (reads_blocks) {
    if (blocks_.score(queries_, rows, k, scores, prefetcher)) return;
    if (!can_stream<T>(k.dtype)) {
      for (Index key = 0; key < k.count; ++key) {
        const Strided blocks{const_cast<std::byte*>(k.row(key)), k.dtype, 0, 1};
        Transfer<T>::load_rows(blocks, 1, k.columns, scratch_.from(key));
      }
      Stream numbers;
      point_at_scratch(k.count, k.columns, numbers);
      return multiply(queries_.from(rows.begin), rows.size(), numbers, scores, prefetcher);
    }
  }
  multiply(queries_.from(rows.begin), rows.size(), k, scores, prefetcher);
}

template <class T>
void FewRows<T>::add_values(const WeightedSums<T>& rows, const Stream& v, StreamPrefetcher& prefetcher) {
  if constexpr (reads_blocks) {
    if (blocks_.add_values(rows, v, prefetcher)) return;
  }
  add_weighted(rows.weights, rows.count, v, rows.rescale, rows.sums, prefetcher);
}

template <class T>
void FewRows<T>::point_at(const Source& source, Index count, Index columns, Stream& stream) const {
  const Strided layout = source.layout();
  const bool can_end = has_masks || columns % lanes<T> == 0;
  if (can_end && layout.column_stride == size_of(layout.dtype) && can_stream<T>(layout.dtype)) {
    stream.point_at(source, count);
    stream.columns = columns;
    return;
  }
  Transfer<T>::load_rows(source, count, columns, scratch_);
  point_at_scratch(count, columns, stream);
}

template <class T>
void FewRows<T>::point_at_stored(const Source& source, Index count, Index columns, Stream& stream) const {
  if (!reads_blocks || !is_quantized(source.layout().dtype)) return point_at(source, count, columns, stream);
  stream.point_at(source, count);
  stream.columns = columns;
}

template <class T>
void FewRows<T>::point_at_finite(const Source& source, Index count, Index columns, Stream& stream) const {
  Transfer<T>::load_rows(source, count, columns, scratch_);
  for (Index row = 0; row < count; ++row) {
    for (T* number = scratch_.row(row); number < scratch_.row(row) + columns; number += lanes<T>) {
      store(number, load(number) * T{0} == T{0} ? load(number) : Vec<T>{});
    }
  }
  point_at_scratch(count, columns, stream);
}

template <class T>
void FewRows<T>::point_at_scratch(Index count, Index columns, Stream& stream) const {
  stream.point_at(scratch_.strided(), count);
  stream.columns = round_up(columns, lanes<T>);
}

template <class T>
void FewRows<T>::multiply(Tile<T> left, Index rows, const Stream& right, Tile<T> results,
                          StreamPrefetcher& prefetcher) {
  for_each_row_group<T>(rows, right.dtype, [&, before = prefetcher]<class S>(Tag<S>, auto count, Index first) {
    prefetcher = dot_products<T, S, count>(left.from(first), right, results.from(first), before);
  });
}

template <class T>
void FewRows<T>::add_weighted(Tile<T> weights, Index rows, const Stream& right, const T* rescale, Tile<T> sums,
                              StreamPrefetcher& prefetcher) {
  for_each_row_group<T>(rows, right.dtype, [&, before = prefetcher]<class S>(Tag<S>, auto count, Index first) {
    prefetcher = weighted_sums<T, S, count>(weights.row(first), right, rescale + first, sums.from(first), before);
  });
}

template <class T>
void FewRows<T>::apply_options(Index entry, const Row& row, Range tile, T* scores, T* mod_derivatives) const {
  const Vec<T> hidden = splat(minus_infinity<T>);
  const auto update = [&](const auto& function) HEADWISE_LAMBDA {
    for (Index key = 0; key < tile.size(); key += lanes<T>) store(scores + key, function(load(scores + key), key));
  };
  const auto load_option = [&](const Operand& operand) {
    Transfer<T>::load_rows(matrix_of(problem_, operand, entry, row.head).from(row.query, tile.begin), 1, tile.size(),
                           options_);
  };
  if (problem_.score_mod.is_active()) {
    const ScoreMod<T> mod = problem_.score_mod.template as<T>();
    update([&](Vec<T> score, Index key) {
      const Vec<T> slope = mod.apply(score, VectorTanh{});
      if (mod_derivatives != nullptr) store(mod_derivatives + key, slope);
      return score;
    });
  }
  if (const Operand& alibi = problem_.alibi) {
    const auto slope = static_cast<T>(read_number(problem_.address(alibi, entry, row.head), alibi.dtype));
    update([&](Vec<T> score, Index key) {
      return score - slope * absolute(static_cast<T>(nearest_key(row.position, row.keys) - tile.begin - key) -
                                      lane_numbers<T>());
    });
  }
  if (row.biased) {
    load_option(problem_.bias);
    update([&](Vec<T> score, Index key) {
      const Vec<T> bias = load(options_.data + key);
      return bias == hidden ? hidden : score + bias;
    });
  }
  if (row.masked) {
    load_option(problem_.mask);
    update([&](Vec<T> score, Index key) { return load(options_.data + key) == T{0} ? hidden : score; });
  }
  const Range own = intersect(row.keys, tile);
  if (own.size() == round_up(tile.size(), lanes<T>)) return;
  update([&](Vec<T> score, Index key) {
    const Vec<T> at = lane_numbers<T>() + static_cast<T>(key);
    return ((at >= static_cast<T>(own.begin - tile.begin)) & (at < static_cast<T>(own.end - tile.begin))) ? score
                                                                                                          : hidden;
  });
}

template class FewRows<float>;
template class FewRows<double>;

}  // namespace headwise::cpu::HEADWISE_ISA
