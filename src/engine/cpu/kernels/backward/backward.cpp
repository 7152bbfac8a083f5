// The backward pass: five products for each tile, with the weights recomputed, as in FlashAttention (Dao and others
// 2022). S, P and their gradients are [keys × rows], and delta = dO·O − dlse is one number for each row.
//
//   Sᵀ = K·Qᵀ     dPᵀ = V·dOᵀ     dS = P·(dP − delta)     dQᵀ += Kᵀ·dSᵀ     dV += Pᵀ·dO     dK += dSᵀ·Q
//
// A task is a Cell (cpu/plans.h): some of one key head's rows, on some of its keys.
//
// Without v, the result was the weights, and dP is read from their gradient.
//
// Memory traffic: q, the output and its gradient are read once, and dq written once. k and v are read, and the
// sums of dk and dv updated, once for each block of rows.
#include "engine/cpu/kernels/backward/gradient_rows.h"
#include "engine/cpu/kernels/backward/task.h"
#include "engine/cpu/kernels/gemm/amx.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/products/policy.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

template <class T>
class Backward {
 public:
  Backward(const BackwardPlan& plan, Worker& worker)
      : plan_(plan),
        problem_(plan.problem),
        worker_(worker),
        block_rows_(plan.block_rows),
        tile_keys_(smaller(backward_tile_keys, problem_.keys)),
        needs_scores_gradient_(plan.dq || plan.dk || plan.dbias),
        block_(problem_, block_rows_, tile_keys_, worker),
        context_{problem_, block_, block_rows_, tile_keys_, worker},
        qk_(score_product(context_, plan.products.scores)),
        products_(gradient_products(context_, plan)),
        rows_(plan, block_, products_, worker),
        scratch_keys_(take_padded<T>(worker, tile_keys_, problem_.head_size)),
        scratch_values_(take_padded<T>(worker, tile_keys_, problem_.value_size)),
        weights_(take_padded<T>(worker, tile_keys_ + margin, block_rows_)),
        score_gradients_(take_padded<T>(worker, tile_keys_ + margin, block_rows_)),
        mod_derivatives_(problem_.score_mod.is_active() ? worker.take<T>(tile_keys_ * width) : nullptr) {}

  /// Takes a cell's blocks of rows from the last to the first, which is the order that every schedule sums them in.
  void run(const Cell& cell, const Cell* next) {
    cell_ = cell;
    next_cell_ = next;
    unit_ = unit_of(problem_, cell.unit);
    const SumsLayout& layout = plan_.sums;
    if (cell.sums == nullptr && own_sums_ == nullptr)
      own_sums_ = worker_.take<T>(layout.dq_start + block_rows_ * problem_.head_size);
    T* sums = cell.sums != nullptr ? reinterpret_cast<T*>(cell.sums) : own_sums_;
    dk_ = {sums, layout.key_stride};
    dv_ = {sums + layout.dv_start, layout.value_stride};
    for (Range rows = block_before(cell.rows.end);; rows = block_before(rows.begin)) {
      dq_ = sums + layout.dq_start + (cell.sums != nullptr && plan_.dq ? rows.begin * problem_.head_size : 0);
      run_block(rows);
      if (rows.begin == cell.rows.begin || worker_.stopped()) return;
    }
  }

 private:
  static constexpr Index width = panel_width<T>;
  static_assert(max_backward_rows % width == 0);
  static constexpr Index margin = GradientProducts<T>::margin;

  /// A unit's rows of k, v or their gradients, from `key` on.
  [[nodiscard]] Strided matrix(const Operand& operand, Unit unit, Index key) const {
    return matrix_of(problem_, operand, unit.entry, unit.first_head).from(key);
  }

  [[nodiscard]] Range block_before(Index end) const { return {(end - 1) / block_rows_ * block_rows_, end}; }

  /// The panel's sums of dQᵀ, [head size × rows].
  [[nodiscard]] Tile<T> dq_of(const Panel<T>& panel) const { return {dq_ + panel.first * problem_.head_size, width}; }

  /// The sums of dk or dv from `key` on. They wrap around if they have room for one tile only.
  [[nodiscard]] Tile<T> sums_from(Tile<T> sums, Index key) const { return sums.from(key % plan_.sums.keys); }

  /// Adds a block's terms on the cell's keys to all the sums, and writes those sums that it completes.
  void run_block(Range rows) {
    block_.describe(unit_, rows);
    const bool first_keys = cell_.keys.begin == 0;
    const bool tiles_wanted = needs_scores_gradient_ || plan_.dv;
    const Range keys = tiles_wanted ? intersect(block_.keys(), cell_.keys) : Range{};
    if (plan_.deltas != nullptr && (first_keys || !keys.empty()))
      rows_.load_deltas(cell_.unit * problem_.unit_rows() + rows.begin, first_keys);
    if (plan_.dq && first_keys) __builtin_memset(dq_, 0, round_up(rows.size(), width) * problem_.head_size * sizeof(T));
    if (!keys.empty()) {
      qk_.load_queries();
      rows_.load_rows();
    }
    // Blocks go from the last rows to the first. So the last block clears the sums of dk and dv, and the first writes
    // them. Both do so tile by tile, while the sums are in the cache.
    const bool clears = rows.end == problem_.unit_rows();
    const bool writes = rows.begin == 0;
    for_each_tile(clears || writes ? cell_.keys : keys, backward_tile_keys, [&](Range tile) {
      if (clears) clear_dk_and_dv(tile);
      if (const Range seen = intersect(tile, keys); !seen.empty()) {
        prefetch_next(rows, seen, keys);
        run_tile(seen);
      }
      if (writes) write_dk_and_dv(tile);
      return true;
    });
    if (plan_.dq && cell_.keys.end == problem_.keys) write_dq();
  }

  void prefetch_keys(Unit unit, Range keys, const Operand& k, const Operand& v) {
    if (k) prefetcher_.add(matrix(k, unit, keys.begin), keys.size(), problem_.head_size);
    if (v) prefetcher_.add(matrix(v, unit, keys.begin), keys.size(), problem_.value_size);
  }

  void prefetch_block(Unit unit, Range rows, Range keys) {
    block_.prefetch_rows(plan_.inputs.output_gradient, unit, rows, problem_.value_size, prefetcher_);
    block_.prefetch_rows(plan_.inputs.output, unit, rows, problem_.value_size, prefetcher_);
    block_.prefetch_rows(problem_.q, unit, rows, problem_.head_size, prefetcher_);
    prefetch_keys(unit, intersect(keys, {keys.begin, keys.begin + backward_tile_keys}), problem_.k, problem_.v);
  }

  /// During a tile, fetches the next one. During the last, fetches the start of the next block.
  void prefetch_next(Range rows, Range tile, Range keys) {
    prefetcher_.clear();
    if (rows.begin == 0) prefetch_keys(unit_, tile, plan_.dk, plan_.dv);
    if (tile.end < keys.end) {
      prefetch_keys(unit_, intersect(keys, {tile.end, tile.end + backward_tile_keys}), problem_.k, problem_.v);
    }
    if (tile.end + backward_tile_keys / 2 >= keys.end && tile.size() >= smaller(keys.size(), backward_tile_keys / 2)) {
      block_.prefetch_rows(plan_.dq, unit_, rows, problem_.head_size, prefetcher_);
      if (rows.begin > cell_.rows.begin) {
        prefetch_block(unit_, block_before(rows.begin), keys);
      } else if (next_cell_ != nullptr) {
        prefetch_block(unit_of(problem_, next_cell_->unit), block_before(next_cell_->rows.end), next_cell_->keys);
      }
    }
    prefetcher_.spread_over(block_.score_vectors(tile) * (3 * problem_.head_size + 2 * problem_.value_size) /
                            plan_.products.terms_in_lane());
  }

  /// The five products, on the keys of a tile that any panel sees.
  void run_tile(Range tile) {
    Range seen;
    for (const Panel<T>& panel : block_) {
      visible_[panel.first / width] = block_.visible(panel, tile);
      seen = hull(seen, visible_[panel.first / width].keys);
    }
    if (seen.empty()) return;
    const AmxScope amx(plan_.products.scores);
    const Strided keys = matrix(problem_.k, unit_, seen.begin);
    Tile<T> k = qk_.load_keys(keys, seen.size(), scratch_keys_, Walk::down_columns);
    if (k.data == nullptr) k = Transfer<T>::stage(keys, seen.size(), problem_.head_size, scratch_keys_);
    if (problem_.v && needs_scores_gradient_)
      products_.load_values(matrix(problem_.v, unit_, seen.begin), seen.size(), scratch_values_);
    block_.prepare_dropout(seen);
    for (const Panel<T>& panel : block_) {
      const Visible& visible = visible_[panel.first / width];
      if (!visible.keys.empty()) differentiate_scores(panel, visible, visible.keys.begin - seen.begin);
    }
    if (plan_.dq) add_to_dq(seen, k);
    if (plan_.dk || plan_.dv) add_to_dk_and_dv(seen);
  }

  /// Fills the panel's columns of P and dS from row `skip` on.
  void differentiate_scores(const Panel<T>& panel, const Visible& visible, Index skip) {
    const Range keys = visible.keys;
    const Tile<T> weights = weights_.from(skip, panel.first);
    const Tile<T> gradients = score_gradients_.from(skip, panel.first);
    qk_.score(panel, visible, skip, weights, prefetcher_, mod_derivatives_);
    if (!needs_scores_gradient_) {
      apply_softmax</*WithGradients=*/false, /*MayDrop=*/true>(panel, keys, weights, gradients);
      return;
    }
    if (problem_.v) {
      Product<T> product{Tile<T>{},  rows_.transposed_gradients(panel), gradients, keys.size(), problem_.value_size,
                         panel.width};
      products_.weight_gradients(product, skip, prefetcher_);
    } else {
      Transfer<T>::load_panel(block_.rows_of(plan_.inputs.output_gradient, panel, &Row::slot, keys.begin), panel.width,
                              keys.size(), 1, gradients);
    }
    if (problem_.dropout.active) {
      apply_softmax</*WithGradients=*/true, /*MayDrop=*/true>(panel, keys, weights, gradients);
    } else {
      apply_softmax</*WithGradients=*/true, /*MayDrop=*/false>(panel, keys, weights, gradients);
    }
    if (plan_.dbias) {
      Operand dbias = plan_.dbias;
      dbias.data += cell_.bias_copy;
      Transfer<T>::add_panel(gradients, keys.size(), 1, block_.rows_of(dbias, panel, &Row::query, keys.begin));
    }
    // The chain rule through the ScoreMod. A hidden key's derivative may be NaN, and its gradient must stay 0.
    for (Index key = 0; mod_derivatives_ != nullptr && key < keys.size(); ++key) {
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        const Vec<T> gradient = load(gradients.row(key) + lane);
        store(gradients.row(key) + lane,
              gradient == T{0} ? Vec<T>{} : gradient * load(mod_derivatives_ + key * width + lane));
      }
    }
  }

  /// Turns S into P after dropout and, `WithGradients`, dP into dS. Without `MayDrop`, the loop has no code for
  /// dropout.
  template <bool WithGradients, bool MayDrop>
  void apply_softmax(const Panel<T>& panel, Range keys, Tile<T> weights, Tile<T> gradients) const {
    const auto kept_scale = static_cast<T>(problem_.dropout.kept_scale);
    const bool drops = MayDrop && (WithGradients || problem_.dropout.active);
    for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
      const Index row = panel.first + lane;
      const Vec<T> shift = rows_.shift(row);
      const Vec<T> reciprocal = rows_.reciprocal(row);
      const Vec<T> delta = WithGradients ? rows_.delta(row) : Vec<T>{};
      const T* scores = weights.data + lane;
      for_each_exponential(scores, weights.stride, keys.size(), shift, [&](Index key, Vec<T> power) HEADWISE_LAMBDA {
        const Vec<T> weight = power * reciprocal;
        Vec<T> factor = splat(T{1});
        if (drops) factor = block_.kept(row, keys.begin + key) ? splat(kept_scale) : Vec<T>{};
        store(weights.row(key) + lane, MayDrop ? weight * factor : weight);
        if constexpr (WithGradients) {
          T* gradient = gradients.row(key) + lane;
          store(gradient, weight * ((MayDrop ? load(gradient) * factor : load(gradient)) - delta));
        }
      });
    }
  }

  /// `k` with zeros for what is not finite. A hidden key's dS is 0, and 0·NaN must not reach dq; a visible one has
  /// made its dS NaN already.
  [[nodiscard]] Tile<T> finite_keys(Tile<T> k, Index count) const {
    const Index size = problem_.head_size;
    Vec<T> zero_if_finite{};
    T rest = 0;
    for (Index key = 0; key < count; ++key) {
      Vec<T> row{};
      Index column = 0;
      for (; column + lanes<T> <= size; column += lanes<T>)
        row = multiply_add(load(k.row(key) + column), Vec<T>{}, row);
      for (; column < size; ++column) rest += k.row(key)[column] * 0;
      zero_if_finite += row;
    }
    if (rest + sum_of_lanes(zero_if_finite)[0] == 0) return k;
    for (Index key = 0; key < count; ++key) {
      for (Index column = 0; column < size; ++column) {
        const T value = k.row(key)[column];
        scratch_keys_.row(key)[column] = __builtin_isfinite(value) ? value : 0;
      }
    }
    return scratch_keys_;
  }

  /// dQᵀ += Kᵀ·dSᵀ for each panel. `k` starts at the first of `seen`.
  void add_to_dq(Range seen, Tile<T> k) {
    bool hides_keys = false;
    for (const Panel<T>& panel : block_) {
      const Visible& visible = visible_[panel.first / width];
      // Packed keys come in pairs, so a product also reads the hidden neighbour of a visible key.
      hides_keys |= visible.masked || visible.biased ||
                    intersect(visible.keys, panel.all).size() < visible.keys.size() ||
                    (plan_.products.terms_in_lane() > 1 && visible.keys.size() < seen.size());
    }
    products_.load_keys(hides_keys ? finite_keys(k, seen.size()) : k, seen.size());
    for (const Panel<T>& panel : block_) {
      const Visible& visible = visible_[panel.first / width];
      const Range keys = visible.keys;
      if (keys.empty()) continue;
      const Index skip = keys.begin - seen.begin;
      Product<T> product{.a = {},
                         .b = score_gradients_.from(skip, panel.first),
                         .c = dq_of(panel),
                         .rows = problem_.head_size,
                         .depth = keys.size(),
                         .width = panel.width,
                         .update = Update::add,
                         .stairs = visible.stairs()};
      products_.add_to_dq(product, skip, prefetcher_);
    }
  }

  /// The block's rows from the first to the last panel that sees any of `keys`.
  [[nodiscard]] Range rows_seeing(Range keys) const {
    Range rows;
    for (const Panel<T>& panel : block_) {
      if (!intersect(visible_[panel.first / width].keys, keys).empty())
        rows = hull(rows, {panel.first, panel.first + panel.count});
    }
    return rows;
  }

  /// dV += Pᵀ·dO and dK += dSᵀ·Q, which sum over rows. Strips of keys take only the rows that see them, so a diagonal
  /// costs little.
  void add_to_dk_and_dv(Range seen) {
    constexpr Index strip = 24;
    for (Index first = seen.begin; first < seen.end;) {
      Range keys{first, smaller(first + strip, seen.end)};
      const Range rows = rows_seeing(keys);
      while (keys.end < seen.end) {
        const Range more{keys.end, smaller(keys.end + strip, seen.end)};
        const Range more_rows = rows_seeing(more);
        if (more_rows.begin != rows.begin || more_rows.end != rows.end) break;
        keys.end = more.end;
      }
      first = keys.end;
      if (rows.empty()) continue;
      clear_unseen(rows, keys, seen.begin);
      const auto add = [&](Tile<T> left, Tile<T> right, Tile<T> sums) {
        const Tile<T> a = left.from(keys.begin - seen.begin, rows.begin);
        const Tile<T> b = right.from(rows.begin / plan_.products.terms_in_lane());
        Product<T> product{a, b, sums_from(sums, keys.begin), keys.size(), rows.size(), sums.stride, Update::add};
        products_.add_over_rows(product, prefetcher_);
      };
      if (plan_.dv) add(weights_, rows_.output_gradients(), dv_);
      if (plan_.dk) add(score_gradients_, rows_.queries(), dk_);
    }
  }

  /// Zeroes P and dS where a panel skipped some of `keys`.
  void clear_unseen(Range rows, Range keys, Index first_key) {
    for (Index first = rows.begin; first < rows.end; first += width) {
      const Range computed = intersect(visible_[first / width].keys, keys);
      if (computed.size() == keys.size()) continue;
      for (Index key = keys.begin; key < keys.end; ++key) {
        if (computed.contains(key)) continue;
        HEADWISE_UNROLL for (Index lane = 0; lane < width; lane += lanes<T>) {
          store(weights_.row(key - first_key) + first + lane, Vec<T>{});
          store(score_gradients_.row(key - first_key) + first + lane, Vec<T>{});
        }
      }
    }
  }

  void clear_dk_and_dv(Range tile) {
    __builtin_memset(sums_from(dk_, tile.begin).data, 0, tile.size() * dk_.stride * sizeof(T));
    __builtin_memset(sums_from(dv_, tile.begin).data, 0, tile.size() * dv_.stride * sizeof(T));
  }

  void write_dk_and_dv(Range tile) {
    const auto write_one = [&](const Operand& gradient, Tile<T> sums, Index columns, T factor) {
      if (!gradient) return;
      Transfer<T>::store_rows(sums_from(sums, tile.begin), tile.size(), columns, factor,
                              matrix(gradient, unit_, tile.begin));
    };
    write_one(plan_.dk, dk_, problem_.head_size, static_cast<T>(problem_.scale));
    write_one(plan_.dv, dv_, problem_.value_size, 1);
  }

  /// Selected rows may name a query twice, so theirs are added.
  void write_dq() {
    const auto scale = static_cast<T>(problem_.scale);
    alignas(vector_bytes) T factors[width];
    for (T& factor : factors) factor = scale;
    for (const Panel<T>& panel : block_) {
      const Scattered<T> rows = block_.rows_of(plan_.dq, panel, &Row::query);
      if (problem_.selected_queries != nullptr) {
        Transfer<T>::add_panel(dq_of(panel), problem_.head_size, scale, rows);
      } else {
        Transfer<T>::store_panel(dq_of(panel), problem_.head_size, factors, rows);
      }
    }
  }

  const BackwardPlan& plan_;
  const ScannedProblem& problem_;
  Worker& worker_;
  Index block_rows_, tile_keys_;
  bool needs_scores_gradient_;
  QueryBlock<T> block_;
  PolicyContext<T> context_;
  ScoreProduct<T>& qk_;
  GradientProducts<T>& products_;
  GradientRows<T> rows_;
  Prefetcher prefetcher_;
  Visible visible_[max_backward_rows / width];
  Tile<T> scratch_keys_, scratch_values_;
  /// Pᵀ and dSᵀ for the whole block on one tile.
  Tile<T> weights_, score_gradients_;
  /// The derivative of an active ScoreMod, for one panel on one tile.
  T* mod_derivatives_;
  /// The running sums of a cell that is a whole unit, and so shares them with no other.
  T* own_sums_ = nullptr;
  Cell cell_;
  const Cell* next_cell_ = nullptr;
  Unit unit_{};
  Tile<T> dk_{}, dv_{};
  T* dq_ = nullptr;
};

}  // namespace

template <class T>
void backward(const BackwardPlan& plan, const BackwardSchedule& schedule, Worker& worker) {
  run_cells<Backward<T>>(plan, schedule, worker);
}

template void backward<float>(const BackwardPlan&, const BackwardSchedule&, Worker&);
template void backward<double>(const BackwardPlan&, const BackwardSchedule&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
