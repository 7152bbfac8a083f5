// The forward pass for many rows: FlashAttention-2's loop (Dao 2023), with the online softmax of Milakov and Gimelshein
// (2018). docs/kernels.md derives both. For each tile of keys, and each panel of rows that sees any of it:
//
//   Sᵀ = K·Qᵀ [keys × rows]     m′ = max(m, S)     P = e^(S − m′)     r = e^(m − m′)
//   l = r·l + Σ P               Oᵀ = r·Oᵀ + Vᵀ·Pᵀ [value size × rows]
//
// A task is a block of rows, a panel is as many of them as fit across a register tile, and a unit is one key head with
// the rows of its query heads. scores/query_block.h knows which keys each row sees, and products/ how to multiply.
//
// Memory traffic: q is read and the output written once; k and v are read once for each block of rows. One
// panel's scores for one tile stay in the level-1 cache, and the block's q and output in level 2.
#include "engine/cpu/kernels/forward/task.h"
#include "engine/cpu/kernels/gemm/amx.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/products/policy.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

template <class T>
class Prefill {
 public:
  Prefill(const ForwardPlan& plan, Worker& worker)
      : plan_(plan),
        problem_(plan.problem),
        worker_(worker),
        block_(problem_, plan.block_rows, forward_tile_keys, worker),
        context_{problem_, block_, plan.block_rows, forward_tile_keys, worker},
        scratch_keys_(take_padded<T>(worker, smaller(forward_tile_keys, problem_.keys), problem_.head_size)),
        scratch_values_(take_padded<T>(worker, smaller(forward_tile_keys, problem_.keys), plan.value_size)),
        qk_(score_product(context_, plan.products.scores)),
        pv_(value_product(context_, plan.products.others)),
        exact_pv_(value_product(context_, nullptr)),
        scores_{worker.take<T>((forward_tile_keys + 2 * margin) * width) + margin * width, width},
        outputs_(worker.take<T>(plan.block_rows * plan.value_size)),
        row_max_(worker.take<T>(plan.block_rows)),
        row_sum_(worker.take<T>(plan.block_rows)),
        accepted_(worker.take<std::uint64_t>(plan.block_rows / width)),
        pending_(worker.take<std::uint64_t>(plan.block_rows / width)),
        started_(worker.take<bool>(plan.block_rows / width)) {}

  /// The plan's products take the rows that they accept. The exact ones then take all rows that are still pending,
  /// which in float32 and float64 are none.
  void run(Index index) {
    const ForwardTask task = index == next_index_ ? next_ : forward_task(plan_, index);
    block_.describe(task.unit, task.rows);
    if (!intersect(block_.keys(), task.keys).empty()) qk_.load_queries();
    for (const Panel<T>& panel : block_) {
      accepted(panel) = pv_.accepted_rows(panel, scratch_values_);
      pending(panel) = accepted(panel) != 0 ? panel.all_rows() : 0;
      for (Index lane = 0; plan_.is_second_attempt && lane < panel.count; ++lane) {
        if (!plan_.computes(task.first_row + place_of(panel.rows[lane]))) pending(panel) ^= std::uint64_t{1} << lane;
      }
    }
    attend(task, qk_, pv_);
    bool is_done = true;
    for (const Panel<T>& panel : block_) {
      pending(panel) = flag_inaccurate_rows(panel) | (panel.all_rows() & ~accepted(panel));
      is_done &= pending(panel) == 0;
    }
    if (is_done) return;
    gather_pending_rows();
    attend(task, qk_.exact(), exact_pv_);
  }

 private:
  static constexpr Index width = panel_width<T>;
  static constexpr Index margin = ValueProduct<T>::margin;

  /// A bit for each row that the plan's products have accepted.
  [[nodiscard]] std::uint64_t& accepted(const Panel<T>& panel) const { return accepted_[panel.first / width]; }
  /// A bit for each row that the next call of `attend` is to compute and write. It skips a panel that has none.
  [[nodiscard]] std::uint64_t& pending(const Panel<T>& panel) const { return pending_[panel.first / width]; }
  /// Whether the panel's output holds anything yet.
  [[nodiscard]] bool& started(const Panel<T>& panel) const { return started_[panel.first / width]; }

  /// A row's number in its unit.
  [[nodiscard]] Index place_of(const Row& row) const {
    return row.slot * problem_.group + row.head - block_.unit().first_head;
  }

  /// Moves the pending rows together, so that a few in each panel do not cost as much as all. A row's bits are the same
  /// beside any others, except that it multiplies their values by 0. So those must be known to be finite.
  void gather_pending_rows() {
    bool is_scattered = false;
    for (const Panel<T>& panel : block_) {
      if (pending(panel) == 0) continue;
      if (!covers(finite_values_, panel.any)) return;
      is_scattered |= pending(panel) != panel.all_rows();
    }
    if (!is_scattered) return;
    block_.keep_rows(pending_);
    qk_.exact().load_queries();
    for (const Panel<T>& panel : block_) pending(panel) = panel.all_rows();
  }

  /// Oᵀ, before it is divided by the rows' sums.
  [[nodiscard]] Tile<T> outputs_of(const Panel<T>& panel) const {
    return {outputs_ + panel.first * plan_.value_size, width};
  }

  [[nodiscard]] std::uint64_t flag_inaccurate_rows(const Panel<T>& panel) const {
    if (!started(panel)) return 0;
    return pv_.flag_inaccurate_rows(panel, outputs_of(panel), row_max_ + panel.first, row_sum_ + panel.first);
  }

  /// One pass over the task's keys, which computes the panels that have pending rows, and writes those rows.
  void attend(const ForwardTask& task, ScoreProduct<T>& qk, ValueProduct<T>& pv) {
    Range keys;
    for (const Panel<T>& panel : block_) {
      if (pending(panel) != 0) keys = hull(keys, panel.any);
      started(panel) = false;
      for (Index row = panel.first; row < panel.first + panel.width; row += lanes<T>) {
        store(row_max_ + row, splat(minus_infinity<T>));
        store(row_sum_ + row, Vec<T>{});
      }
    }
    keys = intersect(keys, task.keys);
    finite_values_ = {keys.begin, keys.begin};
    for_each_tile(keys, plan_.tile_keys, [&](Range tile) {
      prefetch_next(task, tile, keys);
      attend_to_tile(tile, qk, pv);
      return tile.end == keys.end || !worker_.stopped();
    });
    for (const Panel<T>& panel : block_) {
      if (plan_.splits > 1) {
        write_partial(panel, task.first_partial, pv);
      } else if (pending(panel) != panel.all_rows()) {
        write_rows(panel, pending(panel));
      } else {
        write_output(panel);
      }
    }
  }

  void attend_to_tile(Range tile, ScoreProduct<T>& qk, ValueProduct<T>& pv) {
    const AmxScope amx(plan_.products.scores);
    bool is_loaded = false;
    for (const Panel<T>& panel : block_) {
      if (pending(panel) == 0) continue;
      const Visible visible = block_.visible(panel, tile);
      if (visible.keys.empty()) continue;
      // Not before, since a mask may hide the tile from every panel.
      if (!is_loaded) load_tile(tile, qk, pv);
      is_loaded = true;
      qk.score(panel, visible, visible.keys.begin - tile.begin, scores_, prefetcher_, nullptr);
      alignas(vector_bytes) T rescale[width];
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        store(rescale + lane, update_softmax(panel, visible, lane, pv));
      }
      if (plan_.value_size == 0) continue;
      const Update update = started(panel) ? Update::rescale_and_add : Update::overwrite;
      Product<T> product{Tile<T>{},   scores_, outputs_of(panel), plan_.value_size, visible.keys.size(),
                         panel.width, update,  rescale,           visible.stairs()};
      pv.add_values(panel, visible, product, prefetcher_);
      started(panel) = true;
    }
  }

  /// Whether each value is the first columns of its key, as in a latent cache. It is then fetched and converted once.
  [[nodiscard]] bool is_prefix_of(const Source& v, const Source& k) const {
    return plan_.value_size <= problem_.head_size && v.coincides_with(k);
  }

  void load_tile(Range tile, ScoreProduct<T>& qk, ValueProduct<T>& pv) {
    const Source k = keys_of(problem_, block_.unit()).from(tile.begin);
    const Source v = values_of(problem_, block_.unit()).from(tile.begin);
    const Tile<T> keys = qk.load_keys(k, tile.size(), scratch_keys_, Walk::along_rows);
    if (keys.data == scratch_keys_.data && is_prefix_of(v, k)) {
      pv.load_values(keys.strided(), tile, scratch_values_);
    } else if (plan_.value_size > 0) {
      pv.load_values(v, tile, scratch_values_);
    }
    if (tile.begin == finite_values_.end && pv.has_finite_values()) finite_values_.end = tile.end;
    block_.prepare_dropout(tile);
  }

  /// The online softmax for the vector of rows from `lane` on: updates m and l, turns S into P, and returns r.
  Vec<T> update_softmax(const Panel<T>& panel, const Visible& visible, Index lane, ValueProduct<T>& pv) {
    const Index row = panel.first + lane;
    T* scores = scores_.data + lane;
    const Vec<T> old_max = load(row_max_ + row);
    Vec<T> partial[4] = {old_max, old_max, old_max, old_max};
    in_steps<4>(visible.counts[lane / lanes<T>], [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) partial[i] =
          maximum(partial[i], load(scores + (key + i) * width));
    });
    const Vec<T> new_max = maximum(maximum(partial[0], partial[1]), maximum(partial[2], partial[3]));
    const Vec<T> shift = softmax_shift(new_max);
    const Vec<T> sum = pv.exponentiate(panel, visible, lane, scores, shift);
    const Vec<T> rescale = exponential(old_max - shift);
    store(row_max_ + row, new_max);
    store(row_sum_ + row, multiply_add(load(row_sum_ + row), rescale, sum));
    return rescale;
  }

  void prefetch_keys(Unit unit, Range keys) {
    const Source k = keys_of(problem_, unit).from(keys.begin);
    const Source v = values_of(problem_, unit).from(keys.begin);
    prefetcher_.add(k, keys.size(), problem_.head_size);
    if (!is_prefix_of(v, k)) prefetcher_.add(v, keys.size(), plan_.value_size);
  }

  /// During a tile, fetches the next one. During the last, fetches the output and the start of the next task.
  void prefetch_next(const ForwardTask& task, Range tile, Range keys) {
    prefetcher_.clear();
    if (tile.end < keys.end) {
      prefetch_keys(task.unit, intersect(keys, {tile.end, tile.end + plan_.tile_keys}));
    } else {
      if (plan_.splits == 1)
        block_.prefetch_rows(plan_.results.output, task.unit, task.rows, plan_.value_size, prefetcher_);
      next_index_ = worker_.upcoming();
      if (next_index_ >= 0) {
        next_ = forward_task(plan_, next_index_);
        block_.prefetch_rows(problem_.q, next_.unit, next_.rows, problem_.head_size, prefetcher_);
        prefetch_keys(next_.unit, intersect(next_.keys, {next_.keys.begin, next_.keys.begin + plan_.tile_keys}));
      }
    }
    prefetcher_.spread_over(block_.score_vectors(tile) * (problem_.head_size + plan_.value_size) /
                            plan_.products.terms_in_lane());
  }

  /// Writes O / l for a whole panel, with its statistics and log-sum-exp if they are wanted.
  void write_output(const Panel<T>& panel) {
    alignas(vector_bytes) T factors[width] = {};
    const bool only_output = !problem_.sinks && !plan_.results.lse && !plan_.results.statistics;
    for (Index lane = 0; only_output && lane < panel.width; lane += lanes<T>) {
      const Vec<T> sum = load(row_sum_ + panel.first + lane);
      const Vec<T> share = splat(static_cast<T>(problem_.dropout.kept_scale));
      store(factors + lane, ((sum == T{0}) | (share == T{0})) ? Vec<T>{} : share / sum);
    }
    for (Index lane = 0; !only_output && lane < panel.count; ++lane) {
      factors[lane] = finalize_softmax(plan_, block_.unit().entry, panel.rows[lane], row_max_[panel.first + lane],
                                       row_sum_[panel.first + lane]);
    }
    if (plan_.value_size == 0) return;
    Transfer<T>::store_panel(outputs_of(panel), plan_.value_size, factors,
                             block_.rows_of(plan_.results.output, panel, &Row::slot));
  }

  /// The same for the rows whose bits are set. The others keep what the first pass wrote, so that a row's bits do not
  /// depend on its neighbours.
  void write_rows(const Panel<T>& panel, std::uint64_t rows) {
    T* output = scratch_values_.data;
    for (; rows != 0; rows &= rows - 1) {
      const Index lane = __builtin_ctzll(rows);
      for (Index column = 0; column < plan_.value_size; ++column) output[column] = outputs_of(panel).row(column)[lane];
      finalize_row(plan_, block_.unit().entry, panel.rows[lane], row_max_[panel.first + lane],
                   row_sum_[panel.first + lane], output);
    }
  }

  /// Leaves each pending row's (m, l, o) for merge.cpp. The other rows go to scratch memory.
  void write_partial(const Panel<T>& panel, Index first_record, const ValueProduct<T>& pv) {
    if (pending(panel) == 0) return;
    alignas(vector_bytes) T factors[width] = {};
    Scattered<T> rows{{}, panel.count, dtype_of<T>(), sizeof(T)};
    for (Index lane = 0; lane < panel.count; ++lane) {
      const bool is_pending = (pending(panel) >> lane & 1U) != 0;
      T* record =
          is_pending ? partial_record<T>(plan_, first_record + place_of(panel.rows[lane])) : scratch_values_.data;
      record[0] = row_max_[panel.first + lane];
      record[1] = row_sum_[panel.first + lane];
      record[2 + plan_.value_size] = started(panel) ? pv.variance(panel.first + lane) : 0;
      rows.rows[lane] = reinterpret_cast<std::byte*>(record + 2);
      factors[lane] = 1;
    }
    if (started(panel)) Transfer<T>::store_panel(outputs_of(panel), plan_.value_size, factors, rows);
  }

  const ForwardPlan& plan_;
  const ScannedProblem& problem_;
  Worker& worker_;
  QueryBlock<T> block_;
  PolicyContext<T> context_;
  Prefetcher prefetcher_;
  Tile<T> scratch_keys_, scratch_values_;
  /// The products Q·Kᵀ and P·V.
  ScoreProduct<T>& qk_;
  ValueProduct<T>&pv_, &exact_pv_;
  /// Sᵀ, and then Pᵀ, of one panel on one tile.
  Tile<T> scores_;
  /// The online softmax's o, m and l for the block's rows.
  T *outputs_, *row_max_, *row_sum_;
  std::uint64_t *accepted_, *pending_;
  bool* started_;
  /// The keys whose values the last pass found to be finite.
  Range finite_values_;
  /// The task that was prefetched. Finding a task takes several divisions, which a short sequence would feel twice.
  Index next_index_ = -1;
  ForwardTask next_{};
};

}  // namespace

template <class T>
void prefill(const ForwardPlan& plan, Worker& worker) {
  Prefill<T> kernel(plan, worker);
  for (Index task = 0; worker.next(task);) kernel.run(task);
}

template void prefill<float>(const ForwardPlan&, Worker&);
template void prefill<double>(const ForwardPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
