// The forward pass for many rows, with an online softmax.
//
// Memory traffic: q is read and the output written once; k and v are read once for each block of rows. One
// panel's scores for one tile stay in the level-1 cache, and the block's q and output in level 2.
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/forward_task.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/query_block.h"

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
        spare_keys_(take_padded<T>(worker, smaller(forward_tile_keys, problem_.keys), problem_.head_size)),
        spare_values_(take_padded<T>(worker, smaller(forward_tile_keys, problem_.keys), plan.value_size)),
        scores_{worker.take<T>(forward_tile_keys * width), width},
        outputs_(worker.take<T>(plan.block_rows * plan.value_size)),
        largest_(worker.take<T>(plan.block_rows)),
        sums_(worker.take<T>(plan.block_rows)),
        started_(worker.take<bool>(plan.block_rows / width)) {}

  void run(const ForwardTask& task) {
    block_.describe(task.unit, task.rows);
    for (const Panel<T>& panel : block_) {
      started_[panel.first / width] = false;
      for (Index lane = panel.first; lane < panel.first + width; lane += lanes<T>) {
        store(largest_ + lane, splat(minus_infinity<T>));
        store(sums_ + lane, Vec<T>{});
      }
    }
    const Range keys = intersect(block_.keys(), task.keys);
    if (!keys.empty()) block_.load_queries();
    for_each_tile(keys, forward_tile_keys, [&](Range tile) {
      look_ahead(task, tile, keys);
      attend(tile);
      return tile.end == keys.end || !worker_.stopped();
    });
    for (const Panel<T>& panel : block_) {
      if (plan_.splits > 1) {
        write_partial(panel, task.first_partial + panel.first);
      } else {
        write_output(panel);
      }
    }
  }

 private:
  static constexpr Index width = panel_width<T>;

  [[nodiscard]] Tile<T> outputs_of(const Panel<T>& panel) const {
    return {outputs_ + panel.first * plan_.value_size, width};
  }

  [[nodiscard]] Strided matrix(const Operand& operand, Unit unit, Index key) const {
    return matrix_of(problem_, operand, unit.entry, unit.first_head).from(key);
  }

  void look_ahead_keys(Unit unit, Range keys) {
    lookahead_.add(matrix(problem_.k, unit, keys.begin), keys.size(), problem_.head_size);
    lookahead_.add(matrix(problem_.v, unit, keys.begin), keys.size(), plan_.value_size);
  }

  /// During a tile, fetches the next one. During the last, fetches the output and the start of the next task.
  void look_ahead(const ForwardTask& task, Range tile, Range keys) {
    lookahead_.clear();
    if (tile.end < keys.end) {
      look_ahead_keys(task.unit, intersect(keys, {tile.end, tile.end + forward_tile_keys}));
    } else {
      if (plan_.splits == 1)
        block_.look_ahead(plan_.results.output, task.unit, task.rows, plan_.value_size, lookahead_);
      if (worker_.upcoming() >= 0) {
        const ForwardTask next = forward_task(plan_, worker_.upcoming());
        block_.look_ahead(problem_.q, next.unit, next.rows, problem_.head_size, lookahead_);
        look_ahead_keys(next.unit, intersect(next.keys, {next.keys.begin, next.keys.begin + forward_tile_keys}));
      }
    }
    Index pairs = 0;
    for (const Panel<T>& panel : block_) pairs += intersect(panel.any, tile).size() * panel.width;
    lookahead_.spread_over(pairs / lanes<T> * (problem_.head_size + plan_.value_size));
  }

  void attend(Range tile) {
    Tile<T> k{};
    Tile<T> v{};
    bool staged = false;
    for (const Panel<T>& panel : block_) {
      const Visible visible = block_.visible(panel, tile);
      const Range keys = visible.keys;
      if (keys.empty()) continue;
      if (!staged) {
        staged = true;
        k = Transfer<T>::stage(matrix(problem_.k, block_.unit(), tile.begin), tile.size(), problem_.head_size,
                               spare_keys_, Walk::along_rows);
        v = Transfer<T>::stage(matrix(problem_.v, block_.unit(), tile.begin), tile.size(), plan_.value_size,
                               spare_values_);
        block_.hash_keys(tile);
      }
      block_.score(panel, visible, k.from(keys.begin - tile.begin), scores_, lookahead_);
      alignas(vector_bytes) T rescale[width];
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        store(rescale + lane, update_softmax(panel.first + lane, scores_.data + lane, visible.counts[lane / lanes<T>]));
      }
      if (plan_.value_size == 0) continue;
      block_.drop(panel, keys, scores_);
      // Oᵀ = rescale·Oᵀ + Vᵀ·Pᵀ
      bool& started = started_[panel.first / width];
      Product<T>{v.from(keys.begin - tile.begin),
                 scores_,
                 outputs_of(panel),
                 plan_.value_size,
                 keys.size(),
                 panel.width,
                 started ? Update::rescale_and_add : Update::overwrite,
                 rescale,
                 visible.stairs()}
          .run_transposed(lookahead_);
      started = true;
    }
  }

  /// Turns one vector's column of scores into P = e^(S − maximum), and returns e^(old maximum − maximum).
  Vec<T> update_softmax(Index row, T* scores, Index keys) {
    constexpr int step = 4;
    const Vec<T> old_largest = load(largest_ + row);
    Vec<T> partial[step] = {old_largest, old_largest, old_largest, old_largest};
    in_steps<step>(keys, [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) partial[i] =
          maximum(partial[i], load(scores + (key + i) * width));
    });
    const Vec<T> largest = maximum(maximum(partial[0], partial[1]), maximum(partial[2], partial[3]));
    const Vec<T> shift = softmax_shift(largest);
    Vec<T> sum{};
    in_steps<step>(keys, [&]<int Count>(Constant<Count>, Index key) HEADWISE_LAMBDA {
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
  Lookahead lookahead_;
  Tile<T> spare_keys_, spare_values_, scores_;
  T* outputs_;
  T *largest_, *sums_;
  /// Whether a panel's output holds anything yet.
  bool* started_;
};

}  // namespace

template <class T>
void prefill(const ForwardPlan& plan, Worker& worker) {
  Prefill<T> kernel(plan, worker);
  for (Index task = 0; worker.next(task);) kernel.run(forward_task(plan, task));
}

template void prefill<float>(const ForwardPlan&, Worker&);
template void prefill<double>(const ForwardPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
