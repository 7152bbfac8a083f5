// Sums up a head's weights, a tile at a time, from the statistics of an earlier pass over the same scores. A
// tile is P = e^(S − m) / l, as in weights.cpp. Entropy, distance and maxima run along rows, and `received` along keys.
//
// Memory traffic: q is read once, and k once for each block of rows. No weight leaves the level-1 cache.
#include "engine/core/element.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/scores/query_block.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

template <class T>
class HeadStatsKernel {
 public:
  HeadStatsKernel(const StatsPlan& plan, Worker& worker)
      : plan_(plan),
        problem_(plan.problem),
        top_(plan.results.top),
        target_count_(plan.results.target_count),
        worker_(worker),
        block_(problem_, plan.block_rows, forward_tile_keys, worker),
        scratch_keys_(take_padded<T>(worker, forward_tile_keys, problem_.head_size)),
        weights_{worker.take<T>(forward_tile_keys * width), width},
        columns_(worker.take<Vec<T>>(forward_tile_keys)),
        shifts_(worker.take<T>(plan.block_rows)),
        factors_(worker.take<T>(plan.block_rows)),
        query_weights_(worker.take<T>(plan.block_rows)),
        targets_(worker.take<std::int32_t>(plan.block_rows * target_count_)),
        sums_(worker.take<Sums>(plan.block_rows / lanes<T>)),
        pooled_rows_(worker.take<double*>(plan.block_rows)),
        ranked_(worker.take<Ranked>(plan.block_rows * top_)) {}

  /// A task is a strip of one head's rows. It has totals of its own, which the driver adds up in order.
  void run(Index task) {
    task_ = task;
    totals_ = plan_.totals + task * total_count;
    const Unit unit = unit_of(problem_, task / plan_.strips);
    const Source keys = keys_of(problem_, unit);
    for_each_tile(plan_.rows_of(task), plan_.block_rows, [&](Range rows) {
      begin_block(unit, rows);
      for_each_tile(block_.keys(), forward_tile_keys, [&](Range tile) {
        prefetcher_.clear();
        prefetcher_.add(keys.from(tile.end), smaller(forward_tile_keys, block_.keys().end - tile.end),
                        problem_.head_size);
        prefetcher_.spread_over(tile.size() * rows.size() / lanes<T> * problem_.head_size);
        add_tile(tile, Transfer<T>::stage(keys.from(tile.begin), tile.size(), problem_.head_size, scratch_keys_,
                                          Walk::along_rows));
        return !worker_.stopped();
      });
      end_block();
      return !worker_.stopped();
    });
  }

 private:
  static constexpr Index width = panel_width<T>;

  /// For one vector of rows. With x the shifted score and w the weight: Σ w, Σ w·x, Σ w·distance, max w and max x.
  struct Sums {
    Vec<T> mass = Vec<T>{}, weighted_scores = Vec<T>{}, distance = Vec<T>{}, largest = Vec<T>{};
    Vec<T> largest_score = splat(minus_infinity<T>);
  };

  struct Ranked {
    T weight;
    std::int32_t key;
  };

  /// Loads a block's rows, and clears what is summed along them.
  void begin_block(Unit unit, Range rows) {
    block_.describe(unit, rows);
    block_.load_queries();
    block_.load_statistics(plan_.statistics, shifts_, factors_);
    const Index padded = round_up(rows.size(), lanes<T>);
    // The lanes past the last row repeat it, and must not count.
    for (Index row = 0; row < padded; ++row)
      factors_[row] *= row < rows.size() ? static_cast<T>(problem_.dropout.kept_scale) : 0;
    for (Index row = 0; row < padded; row += lanes<T>) sums_[row / lanes<T>] = Sums{};
    for (Index index = 0; index < rows.size() * top_; ++index) ranked_[index] = {0, -1};
    load_inputs(unit, rows);
    const Index first_bin = plan_.row_bins.of(plan_.rows_of(task_).begin);
    for (Index row = 0; row < rows.size(); ++row) {
      const Index bin = plan_.row_bins.of(rows.begin + row) - first_bin;
      pooled_rows_[row] = plan_.pooled + (task_ * plan_.strip_bins + bin) * plan_.key_bins.bins;
    }
  }

  /// Loads what each row counts for, and the keys that it is asked about.
  void load_inputs(Unit unit, Range rows) {
    const StatsResults& results = plan_.results;
    for (Index row = 0; row < round_up(rows.size(), lanes<T>); ++row) {
      const auto at = [&](const Operand& input, Index column) {
        return problem_.address(input, unit.entry, unit.first_head, smaller(rows.begin + row, rows.end - 1), column);
      };
      const Operand& weights = results.query_weights;
      query_weights_[row] = weights ? static_cast<T>(read_number(at(weights, 0), weights.dtype)) : 1;
      for (Index target = 0; target < target_count_; ++target)
        targets_[row * target_count_ + target] = read<std::int32_t>(at(results.targets, target));
    }
  }

  /// Adds a tile's weights to every statistic.
  void add_tile(Range tile, Tile<T> k) {
    block_.prepare_dropout(tile);
    for (Index key = 0; key < round_up(tile.size(), lanes<T>); ++key) columns_[key] = Vec<T>{};
    for (const Panel<T>& panel : block_) {
      const Visible visible = block_.visible(panel, tile);
      const Range keys = visible.keys;
      if (keys.empty()) continue;
      block_.score(panel, visible, k.from(keys.begin - tile.begin), weights_, prefetcher_);
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        exponentiate(panel.first + lane, weights_.data + lane, keys);
        const Vec<T> largest = add_weights(panel, lane, keys, columns_ + (keys.begin - tile.begin));
        if (top_ > 0) rank(panel, lane, keys, largest);
      }
      add_neighbours(panel, keys);
    }
    T* received = reinterpret_cast<T*>(plan_.received) + task_ * problem_.keys + tile.begin;
    for (Index first = 0; first < tile.size(); first += lanes<T>) {
      const Vec<T> sums = sum_each<T>(columns_ + first);
      for (Index key = first; key < smaller(first + lanes<T>, tile.size()); ++key) received[key] += sums[key - first];
    }
  }

  /// Turns one vector's column of scores into weights.
  void exponentiate(Index row, T* column, Range keys) {
    const Vec<T> shift = load(shifts_ + row);
    const Vec<T> factor = load(factors_ + row);
    const bool drops = problem_.dropout.active;
    Sums& sums = sums_[row / lanes<T>];
    Vec<T> weighted{};
    Vec<T> largest = sums.largest_score;
    for_each_exponential(column, width, keys.size(), shift, [&](Index key, Vec<T> power) HEADWISE_LAMBDA {
      const Vec<T> x = load(column + key * width) - shift;
      Vec<T> weight = power * factor;
      if (drops) weight = block_.kept(row, keys.begin + key) ? weight : Vec<T>{};
      store(column + key * width, weight);
      largest = maximum(largest, x);
      // Below this bound the weight is 0, and 0·−∞ must stay 0.
      weighted = multiply_add(weight, maximum(splat(T{-1000}), x), weighted);
    });
    sums.weighted_scores += weighted;
    sums.largest_score = largest;
  }

  /// Adds one vector's weights to its rows' sums, to the pooled map and to `columns`. Returns each row's largest.
  Vec<T> add_weights(const Panel<T>& panel, Index lane, Range keys, Vec<T>* columns) {
    Sums& sums = sums_[(panel.first + lane) / lanes<T>];
    const Bins bins = plan_.key_bins;
    const T* weight = weights_.data + lane;
    Vec<T> behind = lane_numbers<T>() + static_cast<T>(panel.rows[lane].position - keys.begin);
    const Vec<T> query_weight = load(query_weights_ + panel.first + lane);
    Vec<T> distance{};
    Vec<T> largest{};
    for (Index key = keys.begin; key < keys.end;) {
      const Index bin = bins.of(key);
      const Index end = bins.bins == 0 ? keys.end : smaller(bins.start(bin + 1), keys.end);
      Vec<T> mass{};
      for (; key < end; ++key, weight += width, behind -= T{1}) {
        const Vec<T> value = load(weight);
        mass += value;
        *columns++ += query_weight == T{0} ? Vec<T>{} : value * query_weight;
        distance = multiply_add(value, absolute(behind), distance);
        largest = maximum(largest, value);
      }
      sums.mass += mass;
      for (Index i = 0; bins.bins > 0 && i < smaller(lanes<T>, panel.count - lane); ++i)
        pooled_rows_[panel.first + lane + i][bin] += mass[i];
    }
    sums.distance += distance;
    sums.largest = maximum(sums.largest, largest);
    return largest;
  }

  /// Adds the weights on single keys: the previous, the same, the next, the first, and each row's targets.
  void add_neighbours(const Panel<T>& panel, Range keys) {
    const Range near{panel.rows[0].position - 1, panel.rows[panel.count - 1].position + 2};
    if (target_count_ == 0 && keys.begin > 0 && intersect(near, keys).empty()) return;
    for (Index lane = 0; lane < panel.count; ++lane) {
      const Index row = panel.first + lane;
      if (query_weights_[row] == 0) continue;
      const auto add = [&](Index total, Index key) HEADWISE_LAMBDA {
        if (keys.contains(key)) totals_[total] += query_weights_[row] * weights_.row(key - keys.begin)[lane];
      };
      const Index position = panel.rows[lane].position;
      add(on_previous, position - 1);
      add(on_same, position);
      add(on_next, position + 1);
      add(on_first, 0);
      for (Index target = 0; target < target_count_; ++target)
        add(total_of_target(target), targets_[row * target_count_ + target]);
    }
  }

  /// Inserts these keys into each row's sorted list of its `top_` largest weights. `largest` lets most rows skip that.
  void rank(const Panel<T>& panel, Index lane, Range keys, Vec<T> largest) {
    for (Index i = 0; i < smaller(lanes<T>, panel.count - lane); ++i) {
      Ranked* ranked = ranked_ + (panel.first + lane + i) * top_;
      for (Index key = 0; key < keys.size() && largest[i] > ranked[top_ - 1].weight; ++key) {
        const T weight = weights_.row(key)[lane + i];
        Index place = top_;
        for (; place > 0 && weight > ranked[place - 1].weight; --place) {
          if (place < top_) ranked[place] = ranked[place - 1];
        }
        if (place < top_) ranked[place] = {weight, static_cast<std::int32_t>(keys.begin + key)};
      }
    }
  }

  /// Writes the rows' largest weights, and adds their sums to the task's totals.
  void end_block() {
    const StatsResults& results = plan_.results;
    const Unit unit = block_.unit();
    for (Index row = 0; row < block_.row_count(); ++row) {
      const Index query = block_.begin()->rows[row].query;
      for (Index place = 0; place < top_; ++place) {
        const Ranked& ranked = ranked_[row * top_ + place];
        write_number(problem_.address(results.top_weights, unit.entry, unit.first_head, query, place),
                     results.top_weights.dtype, ranked.weight);
        write(problem_.address(results.top_keys, unit.entry, unit.first_head, query, place), ranked.key);
      }
      const Sums& sums = sums_[row / lanes<T>];
      const Index lane = row % lanes<T>;
      const double mass = sums.mass[lane];
      const double share = query_weights_[row];
      if (share == 0 || (mass == 0 && sums.largest_score[lane] == minus_infinity<T>)) continue;
      totals_[seeing_rows] += share;
      for (Index target = 0; target < target_count_; ++target) {
        if (targets_[row * target_count_ + target] >= 0) totals_[total_of_target(target) + 1] += share;
      }
      if (mass == 0) continue;
      // log w = x + log(factor)
      totals_[entropy] -= share * (sums.weighted_scores[lane] + mass * __builtin_log(factors_[row]));
      totals_[distance] += share * sums.distance[lane];
      totals_[largest_weight] += __builtin_isnan(mass) != 0 ? mass : share * sums.largest[lane];
    }
  }

  const StatsPlan& plan_;
  const ScannedProblem& problem_;
  Index top_, target_count_;
  Worker& worker_;
  QueryBlock<T> block_;
  Prefetcher prefetcher_;
  Tile<T> scratch_keys_, weights_;
  /// For each key of the tile, its weights summed over the block's vectors.
  Vec<T>* columns_;
  T *shifts_, *factors_, *query_weights_;
  std::int32_t* targets_;
  Sums* sums_;
  double** pooled_rows_;
  Ranked* ranked_;
  Index task_ = 0;
  double* totals_ = nullptr;
};

}  // namespace

template <class T>
void head_stats(const StatsPlan& plan, Worker& worker) {
  HeadStatsKernel<T> kernel(plan, worker);
  for (Index task = 0; worker.next(task);) kernel.run(task);
}

template void head_stats<float>(const StatsPlan&, Worker&);
template void head_stats<double>(const StatsPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
