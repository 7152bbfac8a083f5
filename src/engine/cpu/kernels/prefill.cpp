// The forward pass for many rows: FlashAttention-2's loop (Dao 2023), with the online softmax of Milakov and Gimelshein
// (2018). docs/kernels.md derives both. For each tile of keys, and each panel of rows that sees any of it:
//
//   Sᵀ = K·Qᵀ [keys × rows]     m′ = max(m, S)     P = e^(S − m′)     r = e^(m − m′)
//   l = r·l + Σ P               Oᵀ = r·Oᵀ + Vᵀ·Pᵀ [value size × rows]
//
// Memory traffic: q is read and the output written once; k and v are read once for each block of rows. One
// panel's scores for one tile stay in the level-1 cache, and the block's q and output in level 2.
#include "engine/cpu/kernels/amx.h"
#include "engine/cpu/kernels/elementary.h"
#include "engine/cpu/kernels/forward_task.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/pair_scores.h"
#include "engine/cpu/kernels/pair_values.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

template <class T, bool Paired>
class Prefill {
 public:
  Prefill(const ForwardPlan& plan, Worker& worker)
      : plan_(plan),
        problem_(plan.problem),
        worker_(worker),
        block_(problem_, plan.block_rows, forward_tile_keys, worker),
        spare_keys_(take_padded<T>(worker, smaller(forward_tile_keys, problem_.keys), problem_.head_size)),
        spare_values_(take_padded<T>(worker, smaller(forward_tile_keys, problem_.keys), plan.value_size)),
        pair_scores_(plan.products.scores, problem_, block_, plan.block_rows, forward_tile_keys, worker),
        pair_values_(plan.products.others, problem_, block_, plan.block_rows, worker),
        scores_{worker.take<T>((forward_tile_keys + 2 * margin) * width) + margin * width, width},
        outputs_(worker.take<T>(plan.block_rows * plan.value_size)),
        largest_(worker.take<T>(plan.block_rows)),
        sums_(worker.take<T>(plan.block_rows)),
        started_(worker.take<bool>(plan.block_rows / width)),
        doubts_(worker.take<std::uint64_t>(plan.block_rows / width)) {}

  void run(const ForwardTask& task) {
    block_.describe(task.unit, task.rows);
    const Range keys = intersect(block_.keys(), task.keys);
    if (!keys.empty()) load_queries();
    sweep(task, keys);
    for (const Panel<T>& panel : block_) {
      if (plan_.splits > 1) {
        write_partial(panel, task.first_partial + panel.first);
      } else {
        write_output(panel);
      }
    }
    if constexpr (Paired) {
      if (plan_.products.others != nullptr && find_doubts()) settle_doubts(task, keys);
    }
  }

 private:
  static constexpr Index width = panel_width<T>;
  static constexpr Index margin = Paired ? PairValues::margin : 0;

  [[nodiscard]] bool is_skipped(const Panel<T>& panel) const {
    return Paired && again_ && doubts_[panel.first / width] == 0;
  }

  void sweep(const ForwardTask& task, Range keys) {
    for (const Panel<T>& panel : block_) {
      started_[panel.first / width] = false;
      for (Index lane = panel.first; lane < panel.first + width; lane += lanes<T>) {
        store(largest_ + lane, splat(minus_infinity<T>));
        store(sums_ + lane, Vec<T>{});
      }
    }
    for_each_tile(keys, plan_.tile_keys, [&](Range tile) {
      prefetch_next(task, tile, keys);
      attend(tile);
      return tile.end == keys.end || !worker_.stopped();
    });
  }

  bool find_doubts() {
    // Under a huge bias, the least change in a score may move its sum with the bias by a whole step of float32.
    const T hugest = plan_.products.others->packing == Packing::int16 ? 512 : -minus_infinity<T>;
    std::uint64_t any = 0;
    for (const Panel<T>& panel : block_) {
      std::uint64_t& doubts = doubts_[panel.first / width] = 0;
      if (!started_[panel.first / width] || panel.any.size() < fewest_paired_keys) continue;
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        const Index row = panel.first + lane;
        const auto trusted = (load(sums_ + row) == T{0}) | (pair_values_.trusted(row, outputs_of(panel).from(0, lane)) &
                                                            (absolute(load(largest_ + row)) < hugest));
        for (Index i = 0; i < smaller(lanes<T>, panel.count - lane); ++i)
          doubts |= std::uint64_t{trusted[i] == 0} << static_cast<unsigned>(lane + i);
      }
      any |= doubts;
    }
    return any != 0;
  }

  /// Does the panels again with no rounding to 16 bits, and writes over the rows in doubt alone.
  void settle_doubts(const ForwardTask& task, Range keys) {
    again_ = true;
    sweep(task, keys);
    again_ = false;
    T* output = spare_values_.data;
    for (const Panel<T>& panel : block_) {
      for (std::uint64_t left = doubts_[panel.first / width]; left != 0; left &= left - 1) {
        const Index lane = __builtin_ctzll(left);
        for (Index column = 0; column < plan_.value_size; ++column)
          output[column] = outputs_of(panel).row(column)[lane];
        close_row(plan_, task.unit.entry, panel.rows[lane], largest_[panel.first + lane], sums_[panel.first + lane],
                  output);
      }
    }
  }

  [[nodiscard]] Tile<T> outputs_of(const Panel<T>& panel) const {
    return {outputs_ + panel.first * plan_.value_size, width};
  }

  void prefetch_keys(Unit unit, Range keys) {
    const Source k = keys_of(problem_, unit).from(keys.begin);
    const Source v = values_of(problem_, unit).from(keys.begin);
    prefetcher_.add(k, keys.size(), problem_.head_size);
    if (!starts_keys(v, k)) prefetcher_.add(v, keys.size(), plan_.value_size);
  }

  /// As in a latent cache, whose values need then be neither fetched nor staged again.
  [[nodiscard]] bool starts_keys(const Source& v, const Source& k) const {
    return plan_.value_size <= problem_.head_size && v.coincides_with(k);
  }

  /// During a tile, fetches the next one. During the last, fetches the output and the start of the next task.
  void prefetch_next(const ForwardTask& task, Range tile, Range keys) {
    prefetcher_.clear();
    if (tile.end < keys.end) {
      prefetch_keys(task.unit, intersect(keys, {tile.end, tile.end + plan_.tile_keys}));
    } else {
      if (plan_.splits == 1)
        block_.prefetch_rows(plan_.results.output, task.unit, task.rows, plan_.value_size, prefetcher_);
      if (worker_.upcoming() >= 0) {
        const ForwardTask next = forward_task(plan_, worker_.upcoming());
        block_.prefetch_rows(problem_.q, next.unit, next.rows, problem_.head_size, prefetcher_);
        prefetch_keys(next.unit, intersect(next.keys, {next.keys.begin, next.keys.begin + plan_.tile_keys}));
      }
    }
    Index pairs = 0;
    for (const Panel<T>& panel : block_) pairs += intersect(panel.any, tile).size() * panel.width;
    prefetcher_.spread_over(pairs / lanes<T> * (problem_.head_size + plan_.value_size) / (Paired ? 2 : 1));
  }

  void attend(Range tile) {
    const AmxScope amx(plan_.products.scores != nullptr ? plan_.products.scores : plan_.products.others);
    bool staged = false;
    for (const Panel<T>& panel : block_) {
      if (is_skipped(panel)) continue;
      const Visible visible = block_.visible(panel, tile);
      const Range keys = visible.keys;
      if (keys.empty()) continue;
      const bool may_round = Paired && !again_ && panel.any.size() >= fewest_paired_keys;
      if (!staged || may_round != may_round_) {
        may_round_ = may_round;
        stage(tile);
      }
      staged = true;
      score(panel, visible, keys.begin - tile.begin);
      alignas(vector_bytes) T rescale[width];
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        store(rescale + lane, update_softmax(panel, visible, lane));
      }
      if (plan_.value_size == 0) continue;
      if (!weighs_in_pairs()) block_.drop(panel, keys, scores_);
      // Oᵀ = rescale·Oᵀ + Vᵀ·Pᵀ
      bool& started = started_[panel.first / width];
      add_values(panel, visible,
                 {v_.from(keys.begin - tile.begin), scores_, outputs_of(panel), plan_.value_size, keys.size(),
                  panel.width, started ? Update::rescale_and_add : Update::overwrite, rescale, visible.stairs()});
      started = true;
    }
  }

  [[nodiscard]] bool pairs_scores() const {
    const ProductKind* kind = plan_.products.scores;
    return Paired && kind != nullptr && (may_round_ || kind->packing == Packing::bfloat16);
  }
  [[nodiscard]] bool pairs_values() const { return Paired && may_round_ && plan_.products.others != nullptr; }
  [[nodiscard]] bool weighs_in_pairs() const {
    if constexpr (Paired) return pairs_values() && pair_values_.weighs();
    return false;
  }

  void load_queries() {
    if constexpr (Paired) {
      if (plan_.products.scores != nullptr) return pair_scores_.load_queries();
    }
    block_.load_queries();
  }

  void stage(Range tile) {
    const Source k = keys_of(problem_, block_.unit()).from(tile.begin);
    const Source v = values_of(problem_, block_.unit()).from(tile.begin);
    if (!pairs_scores()) k_ = Transfer<T>::stage(k, tile.size(), problem_.head_size, spare_keys_, Walk::along_rows);
    if (!pairs_values()) {
      const bool is_staged = !pairs_scores() && k_.data == spare_keys_.data && starts_keys(v, k);
      v_ = is_staged ? k_ : Transfer<T>::stage(v, tile.size(), plan_.value_size, spare_values_);
    }
    if constexpr (Paired) {
      if (pairs_scores()) pair_scores_.load_keys(k, tile.size(), spare_keys_);
      if (pairs_values()) pair_values_.load_values(v, tile, spare_values_);
    }
    block_.hash_keys(tile);
  }

  void score(const Panel<T>& panel, const Visible& visible, Index skip) {
    if constexpr (Paired) {
      if (pairs_scores()) return pair_scores_.score(panel, visible, skip, scores_, prefetcher_);
    }
    block_.score(panel, visible, k_.from(skip), scores_, prefetcher_);
  }

  void add_values(const Panel<T>& panel, const Visible& visible, const Product<T>& product) {
    if constexpr (Paired) {
      if (pairs_values()) return pair_values_.multiply(panel, visible, product, prefetcher_);
    }
    product.run_transposed(prefetcher_);
  }

  /// Turns one vector's column of scores into P = e^(S − maximum), and returns e^(old maximum − maximum).
  Vec<T> update_softmax(const Panel<T>& panel, const Visible& visible, Index lane) {
    constexpr int step = 4;
    const Index row = panel.first + lane;
    const Index keys = visible.counts[lane / lanes<T>];
    T* scores = scores_.data + lane;
    const Vec<T> old_largest = load(largest_ + row);
    Vec<T> partial[step] = {old_largest, old_largest, old_largest, old_largest};
    in_steps<step>(keys, [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) partial[i] =
          maximum(partial[i], load(scores + (key + i) * width));
    });
    const Vec<T> largest = maximum(maximum(partial[0], partial[1]), maximum(partial[2], partial[3]));
    const Vec<T> shift = softmax_shift(largest);
    Vec<T> sum{};
    if constexpr (Paired) {
      if (weighs_in_pairs()) sum = pair_values_.weigh(panel, visible, lane, scores, shift);
    }
    in_steps<step>(weighs_in_pairs() ? 0 : keys, [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
      Vec<T> x[Count];
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) x[i] = load(scores + (key + i) * width) - shift;
      exponentials<T, Count>(x);
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
        store(scores + (key + i) * width, x[i]);
        sum += x[i];
      }
    });
    const Vec<T> rescale = exponential(old_largest - shift);
    store(largest_ + row, largest);
    store(sums_ + row, multiply_add(load(sums_ + row), rescale, sum));
    return rescale;
  }

  void write_output(const Panel<T>& panel) {
    alignas(vector_bytes) T factors[width] = {};
    const bool only_output = !problem_.sinks && !plan_.results.lse && !plan_.results.statistics;
    for (Index lane = 0; only_output && lane < panel.width; lane += lanes<T>) {
      const Vec<T> sum = load(sums_ + panel.first + lane);
      const Vec<T> share = splat(static_cast<T>(problem_.dropout.kept_scale));
      store(factors + lane, ((sum == T{0}) | (share == T{0})) ? Vec<T>{} : share / sum);
    }
    for (Index lane = 0; !only_output && lane < panel.count; ++lane) {
      factors[lane] = close_softmax(plan_, block_.unit().entry, panel.rows[lane], largest_[panel.first + lane],
                                    sums_[panel.first + lane]);
    }
    if (plan_.value_size == 0) return;
    Transfer<T>::store_panel(outputs_of(panel), plan_.value_size, factors,
                             block_.rows_of(plan_.results.output, panel, &Row::slot));
  }

  void write_partial(const Panel<T>& panel, Index first_record) {
    alignas(vector_bytes) T factors[width] = {};
    Scattered<T> rows{{}, panel.count, dtype_of<T>(), sizeof(T)};
    for (Index lane = 0; lane < panel.count; ++lane) {
      T* record = partial_record<T>(plan_, first_record + lane);
      record[0] = largest_[panel.first + lane];
      record[1] = sums_[panel.first + lane];
      rows.rows[lane] = reinterpret_cast<std::byte*>(record + 2);
      factors[lane] = 1;
    }
    if (started_[panel.first / width]) Transfer<T>::store_panel(outputs_of(panel), plan_.value_size, factors, rows);
  }

  const ForwardPlan& plan_;
  const ScannedProblem& problem_;
  Worker& worker_;
  QueryBlock<T> block_;
  Prefetcher prefetcher_;
  Tile<T> spare_keys_, spare_values_, k_{}, v_{};
  IfPaired<Paired, PairScores> pair_scores_;
  IfPaired<Paired, PairValues> pair_values_;
  Tile<T> scores_;
  T* outputs_;
  T *largest_, *sums_;
  /// Whether a panel's output holds anything yet.
  bool* started_;
  /// A bit for each of a panel's rows that is to be done again, and whether that is under way.
  std::uint64_t* doubts_;
  bool again_ = false;
  /// Whether the panel at hand may round to 16 bits, which the tile was staged for.
  bool may_round_ = false;
};

}  // namespace

template <class T>
void prefill(const ForwardPlan& plan, Worker& worker) {
  const auto run = [&](auto&& kernel) {
    for (Index task = 0; worker.next(task);) kernel.run(forward_task(plan, task));
  };
  if constexpr (std::is_same_v<T, float> && has_pairs) {
    if (plan.products.scores != nullptr || plan.products.others != nullptr) return run(Prefill<T, true>(plan, worker));
  }
  run(Prefill<T, false>(plan, worker));
}

template void prefill<float>(const ForwardPlan&, Worker&);
template void prefill<double>(const ForwardPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
