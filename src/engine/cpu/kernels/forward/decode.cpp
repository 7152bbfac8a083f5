// The forward pass for a few rows, as in generation, with prefill.cpp's online softmax. A task is one split of one
// key head's keys, for all the rows that share it: S is [rows × keys], and O [rows × value size]. Where key heads lie
// side by side it has several, which take each tile in turn.
//
// Memory traffic: k and v are read once, in their own type, up to a tile after they were fetched. That sets the time.
#include "engine/cpu/kernels/forward/task.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/scores/few_rows.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

template <class T>
class Decode {
 public:
  Decode(const ForwardPlan& plan, Worker& worker)
      : plan_(plan),
        problem_(plan.problem),
        unit_rows_(problem_.unit_rows()),
        max_rows_(plan.units_together * unit_rows_),
        seen_(worker.take<Range>(plan.units_together)),
        active_(worker.take<Range>(plan.units_together)),
        rows_(worker.take<Row>(max_rows_)),
        numbers_(worker.take<Index>(max_rows_)),
        row_max_(worker.take<Vec<T>>(max_rows_)),
        row_sum_(worker.take<Vec<T>>(max_rows_)),
        variances_(worker.take<T>(max_rows_)),
        outputs_(take_rows<T>(worker, max_rows_, plan.value_size)),
        scores_(take_rows<T>(worker, max_rows_, decode_tile_keys)),
        few_rows_(problem_, plan.block_methods, max_rows_, worker) {}

  /// For each tile, all the units' scores come before their values, so that keys and values are each read in one run.
  void run(Index task) {
    const Index split = task % plan_.splits;
    const Index group = task / plan_.splits;
    entry_ = group / plan_.unit_groups();
    units_ = piece(group % plan_.unit_groups(), plan_.units_together, problem_.units_per_entry());
    Range keys;
    for (Index unit = 0; unit < units_.size(); ++unit) {
      seen_[unit] = intersect(start_rows(unit), plan_.keys_of_split(split));
      keys = hull(keys, seen_[unit]);
    }
    for (Index first = keys.begin; first < keys.end;) {
      const Range tile{first, smaller((first / decode_tile_keys + 1) * decode_tile_keys, keys.end)};
      first = tile.end;
      StreamPrefetcher prefetcher = fetch_ahead(tile);
      for (Index unit = 0; unit < units_.size(); ++unit) score(unit, intersect(tile, seen_[unit]), prefetcher);
      for (Index unit = 0; unit < units_.size(); ++unit) add_values(unit, intersect(tile, seen_[unit]), prefetcher);
    }
    for (Index unit = 0; unit < units_.size(); ++unit) {
      for (Index index = active_[unit].begin; index < active_[unit].end; ++index) finish(index, split);
    }
  }

 private:
  /// Units are counted from the task's first.
  [[nodiscard]] Unit place_of(Index unit) const { return {entry_, (units_.begin + unit) * problem_.group}; }

  /// Moves together the rows that this attempt computes, loads and scales their q, clears their sums, and returns the
  /// keys that any of them may see.
  Range start_rows(Index unit) {
    const Index first = unit * unit_rows_;
    const Index first_number = (entry_ * problem_.units_per_entry() + units_.begin + unit) * unit_rows_;
    describe_rows(problem_, place_of(unit), {0, unit_rows_}, rows_ + first);
    active_[unit] = {first, first};
    Range keys;
    for (Index place = 0; place < unit_rows_; ++place) {
      if (!plan_.computes(first_number + place)) continue;
      const Index index = active_[unit].end++;
      const Row& row = rows_[index] = rows_[first + place];
      numbers_[index] = first_number + place;
      keys = hull(keys, row.keys);
      few_rows_.load_query(entry_, row, index);
      for (Index column = 0; column < outputs_.stride; column += lanes<T>)
        store(outputs_.row(index) + column, Vec<T>{});
      row_max_[index] = splat(minus_infinity<T>);
      row_sum_[index] = Vec<T>{};
      variances_[index] = 0;
    }
    return keys;
  }

  /// One unit fetches the next tile's keys and values. Several would push this tile out of the cache with that, and so
  /// fetch its values and then the next keys, half of each in either stream.
  StreamPrefetcher fetch_ahead(Range tile) {
    const Source k = keys_of(problem_, place_of(0));
    const Source v = values_of(problem_, place_of(0));
    const Index key_bytes = units_.size() * k.layout().bytes_to(problem_.head_size);
    const Index value_bytes = units_.size() * v.layout().bytes_to(plan_.value_size);
    // Past the last key in a row there is often the next task's first.
    const Range next{tile.end, smaller(tile.end + decode_tile_keys, k.is_paged() ? problem_.keys : unbounded)};
    const auto add_halves = [&](const Source& source, Range rows, Index bytes) HEADWISE_LAMBDA {
      const Index middle = rows.begin + rows.size() / 2;
      ranges_[0].add(source, {rows.begin, middle}, bytes);
      ranges_[1].add(source, {middle, rows.end}, bytes);
    };
    if (units_.size() == 1) {
      ranges_[0].add(k, next, key_bytes);
      ranges_[1].add(v, next, value_bytes);
    } else {
      add_halves(v, tile, value_bytes);
      add_halves(k, next, key_bytes);
    }
    return {ranges_[0].finish(), ranges_[1].finish()};
  }

  /// S = Q·Kᵀ for one unit.
  void score(Index unit, Range tile, StreamPrefetcher& prefetcher) {
    if (tile.empty()) return;
    few_rows_.point_at_stored(keys_of(problem_, place_of(unit)).from(tile.begin), tile.size(), problem_.head_size,
                              keys_);
    few_rows_.score(active_[unit], keys_, scores_.from(active_[unit].begin), prefetcher);
  }

  /// The online softmax of each of a unit's rows, and then O = r·O + P·V.
  void add_values(Index unit, Range tile, StreamPrefetcher& prefetcher) {
    if (tile.empty()) return;
    const auto [first, end] = active_[unit];
    for (Index index = first; index < end; ++index) {
      few_rows_.apply_options(entry_, rows_[index], tile, scores_.row(index));
      const T rescale = rescale_[index - first] = update_softmax(index, tile.size());
      variances_[index] *= rescale * rescale;
    }
    few_rows_.point_at_stored(values_of(problem_, place_of(unit)).from(tile.begin), tile.size(), plan_.value_size,
                              values_);
    few_rows_.add_values({scores_.from(first), end - first, rescale_, outputs_.from(first), variances_ + first, unit},
                         values_, prefetcher);
  }

  /// Turns a row's scores into P = e^(S − maximum), and returns e^(old maximum − maximum).
  T update_softmax(Index row, Index keys) {
    T* scores = scores_.row(row);
    Vec<T> largest = row_max_[row];
    for (Index key = 0; key < keys; key += lanes<T>) largest = maximum(largest, load(scores + key));
    largest = maximum_of_lanes(largest);
    const Vec<T> shift = softmax_shift(largest);
    const Vec<T> rescale = exponential(row_max_[row] - shift);
    Vec<T> sum{};
    for (Index key = 0; key < keys; key += lanes<T>) {
      const Vec<T> weights = exponential(load(scores + key) - shift);
      store(scores + key, weights);
      sum += weights;
    }
    row_max_[row] = largest;
    row_sum_[row] = multiply_add(row_sum_[row], rescale, sum);
    return rescale[0];
  }

  /// Writes a row's result or, if its keys are split, its record for merge.cpp.
  void finish(Index row, Index split) {
    const T sum = sum_of_lanes(row_sum_[row])[0];
    const Index number = numbers_[row];
    if (plan_.splits == 1) {
      flag_if_inaccurate(plan_, number, row_max_[row][0], variances_[row], outputs_.row(row));
      finalize_row<T>(plan_, entry_, rows_[row], row_max_[row][0], sum, outputs_.row(row));
      return;
    }
    T* record =
        partial_record<T>(plan_, (number / unit_rows_ * plan_.splits + split) * unit_rows_ + number % unit_rows_);
    record[0] = row_max_[row][0];
    record[1] = sum;
    __builtin_memcpy(record + 2, outputs_.row(row), plan_.value_size * sizeof(T));
    record[2 + plan_.value_size] = variances_[row];
  }

  const ForwardPlan& plan_;
  const ScannedProblem& problem_;
  Index unit_rows_, max_rows_;
  /// The task's, and the keys that each of its units sees.
  Index entry_ = 0;
  Range units_;
  Range* seen_;
  /// Where each unit's rows are in the arrays below, and each row's number among those of all the units.
  Range* active_;
  Row* rows_;
  Index* numbers_;
  /// Every lane holds the maximum, while the lanes of a sum are added at the end.
  Vec<T>*row_max_, *row_sum_;
  T* variances_;
  Tile<T> outputs_, scores_;
  FewRows<T> few_rows_;
  T rescale_[max_block_rows] = {};
  Stream keys_, values_;
  ByteRanges ranges_[2];
};

}  // namespace

template <class T>
void decode(const ForwardPlan& plan, Worker& worker) {
  Decode<T> kernel(plan, worker);
  for (Index task = 0; worker.next(task);) kernel.run(task);
}

template void decode<float>(const ForwardPlan&, Worker&);
template void decode<double>(const ForwardPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
