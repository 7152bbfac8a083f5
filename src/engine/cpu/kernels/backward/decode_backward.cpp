// The backward pass for a few rows, with the five products of backward.cpp. S, P and their gradients are [rows × keys].
// A key's dk and dv are whole after its tile, and so need no running sums.
//
// Memory traffic: k and v are read once, and dk and dv written once. That sets the time.
#include "engine/core/element.h"
#include "engine/cpu/kernels/backward/task.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/scores/few_rows.h"
#include "engine/cpu/kernels/scores/query_block.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

/// sums[key] = Σ weights[row][key]·rows[row]. Its time goes on writing, which `Product` would do in strips of columns.
template <class T>
void sum_over_rows(Tile<T> weights, Tile<T> rows, Index count, Tile<T> sums, Index keys) {
  in_steps<2>(keys, [=]<int Keys>(Constant<Keys>, Index key) HEADWISE_LAMBDA {
    in_steps<4>(rows.stride / lanes<T>, [=]<int Vectors>(Constant<Vectors>, Index first) HEADWISE_LAMBDA {
      Vec<T> totals[Keys][Vectors] = {};
      for (Index row = 0; row < count; ++row) {
        HEADWISE_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Vec<T> right = load(rows.row(row) + (first + v) * lanes<T>);
          HEADWISE_UNROLL for (int i = 0; i < Keys; ++i)
              add_product<Keys>(totals[i][v], splat(weights.row(row)[key + i]), right);
        }
      }
      HEADWISE_UNROLL for (int i = 0; i < Keys; ++i) {
        HEADWISE_UNROLL for (int v = 0; v < Vectors; ++v)
            store(sums.row(key + i) + (first + v) * lanes<T>, totals[i][v]);
      }
    });
  });
}

template <class T>
class DecodeBackward {
 public:
  DecodeBackward(const BackwardPlan& plan, Worker& worker)
      : plan_(plan),
        problem_(plan.problem),
        count_(problem_.unit_rows()),
        few_rows_(problem_, exact_block_methods(problem_), count_, worker),
        output_gradients_(take_rows<T>(worker, count_, problem_.value_size)),
        own_dq_(take_rows<T>(worker, count_, problem_.head_size)),
        weights_(take_rows<T>(worker, count_, decode_tile_keys)),
        score_gradients_(take_rows<T>(worker, count_, decode_tile_keys)),
        scratch_(take_rows<T>(worker, decode_tile_keys, larger(problem_.head_size, problem_.value_size))),
        mod_derivatives_(problem_.score_mod.is_active() ? worker.take<T>(decode_tile_keys) : nullptr),
        rows_(worker.take<Row>(count_)),
        softmaxes_(worker.take<Softmax<T>>(count_)),
        deltas_(worker.take<T>(count_)),
        ones_(worker.take<T>(count_)) {
    for (Index row = 0; row < count_; ++row) deltas_[row] = 0, ones_[row] = 1;
  }

  /// Keys that no row sees get zeros for dk and dv.
  void run(const Cell& cell, const Cell* next) {
    cell_ = cell;
    unit_ = unit_of(problem_, cell.unit);
    dq_ = {cell.sums != nullptr ? reinterpret_cast<T*>(cell.sums) : own_dq_.data, own_dq_.stride};
    if (cell.keys.begin == 0) __builtin_memset(dq_.data, 0, count_ * dq_.stride * sizeof(T));
    const Range keys = intersect(start_rows(), cell.keys);
    clear_dk_and_dv({cell.keys.begin, keys.empty() ? cell.keys.end : keys.begin});
    for_each_tile(keys, decode_tile_keys, [&](Range tile) {
      const bool is_last = tile.end == keys.end && next != nullptr;
      run_tile(tile, is_last ? fetch(unit_of(problem_, next->unit), next->keys) : fetch(unit_, {tile.end, keys.end}));
      return true;
    });
    if (!keys.empty()) clear_dk_and_dv({keys.end, cell.keys.end});
    if (plan_.dq && cell.keys.end == problem_.keys) write_dq();
  }

 private:
  [[nodiscard]] Strided row_of(const Operand& operand, const Row& row, Index Row::* index = &Row::slot) const {
    return matrix_of(problem_, operand, unit_.entry, row.head).from(row.*index);
  }

  [[nodiscard]] Strided keys_from(const Operand& operand, Index key) const {
    return matrix_of(problem_, operand, unit_.entry, unit_.first_head).from(key);
  }

  /// Returns the keys that any row may see.
  Range start_rows() {
    describe_rows(problem_, unit_, {0, count_}, rows_);
    Range keys;
    for (Index index = 0; index < count_; ++index) {
      const Row& row = rows_[index];
      keys = hull(keys, row.keys);
      few_rows_.load_query(unit_.entry, row, index);
      Transfer<T>::load_rows(row_of(plan_.inputs.output_gradient, row), 1, problem_.value_size,
                             output_gradients_.from(index));
      const Strided statistics = row_of(plan_.inputs.statistics, row);
      softmaxes_[index] = softmax_of<T>(problem_, unit_.entry, row, statistics.data, statistics.column_stride);
      if (plan_.deltas != nullptr) deltas_[index] = delta_of(index);
    }
    return keys;
  }

  /// It comes from dP's own product, so that dP − delta is exactly 0 for a row that sees one key, however large.
  T delta_of(Index index) {
    few_rows_.point_at(row_of(plan_.inputs.output, rows_[index]), 1, problem_.value_size, values_);
    StreamPrefetcher nothing = fetch(unit_, {});
    FewRows<T>::multiply(output_gradients_.from(index), 1, values_, score_gradients_, nothing);
    const T delta = score_gradients_.data[0];
    reinterpret_cast<T*>(plan_.deltas)[cell_.unit * count_ + index] = delta;
    const Operand& dlse = plan_.inputs.lse_gradient;
    return dlse ? delta - static_cast<T>(read_number(row_of(dlse, rows_[index]).data, dlse.dtype)) : delta;
  }

  /// The first tile of these keys, and their values.
  StreamPrefetcher fetch(Unit unit, Range keys) {
    keys.end = clamped(keys.end, keys.begin, keys.begin + decode_tile_keys);
    const Source k = keys_of(problem_, unit);
    const Source v = values_of(problem_, unit);
    ranges_[0].add(k, keys, k.layout().bytes_to(problem_.head_size));
    ranges_[1].add(v, keys, v.layout().bytes_to(problem_.value_size));
    return {ranges_[0].finish(), ranges_[1].finish()};
  }

  /// The five products on one tile, for all the rows.
  void run_tile(Range tile, StreamPrefetcher prefetcher) {
    const Source k = keys_of(problem_, unit_).from(tile.begin);
    const bool needs_scores_gradient = plan_.dq || plan_.dk || plan_.dbias;
    if (needs_scores_gradient) {
      few_rows_.point_at(values_of(problem_, unit_).from(tile.begin), tile.size(), problem_.value_size, values_);
      FewRows<T>::multiply(output_gradients_, count_, values_, score_gradients_, prefetcher);
    }
    few_rows_.point_at_stored(k, tile.size(), problem_.head_size, keys_);
    StreamPrefetcher again = prefetcher;
    few_rows_.score({0, count_}, keys_, weights_, prefetcher);
    // A hidden key's dS is 0, and 0·NaN must not reach dq; a visible one makes its dS NaN anyway.
    // The copy also dequantizes the formats that only the scores take as they lie.
    if (plan_.dq && (!can_stream<T>(keys_.dtype) || !are_finite(weights_.data, tile.size())))
      few_rows_.point_at_finite(k, tile.size(), problem_.head_size, keys_);
    for (Index index = 0; index < count_; ++index) {
      recompute_weights(index, tile);
      if (needs_scores_gradient) differentiate_scores(index, tile);
    }
    if (plan_.dq) FewRows<T>::add_weighted(score_gradients_, count_, keys_, ones_, dq_, again);
    write_sums_over_rows(score_gradients_, few_rows_.queries(), plan_.dk, tile, problem_.head_size);
    write_sums_over_rows(weights_, output_gradients_, plan_.dv, tile, problem_.value_size);
  }

  /// A key that is not finite has no finite product with any query.
  [[nodiscard]] static bool are_finite(const T* products, Index count) {
    Vec<T> zero_if_finite{};
    for (Index key = 0; key < count; key += lanes<T>) zero_if_finite += load(products + key) * T{0};
    return sum_of_lanes(zero_if_finite)[0] == 0;
  }

  /// Turns a row's products into P.
  void recompute_weights(Index index, Range tile) {
    T* weights = weights_.row(index);
    few_rows_.apply_options(unit_.entry, rows_[index], tile, weights, mod_derivatives_);
    const Softmax<T> softmax = softmaxes_[index];
    const auto put = [&](Index vector, Vec<T> power)
                         HEADWISE_LAMBDA { store(weights + vector * lanes<T>, power * softmax.reciprocal); };
    for_each_exponential(weights, lanes<T>, ceil_div(tile.size(), lanes<T>), splat(softmax.shift), put);
  }

  /// Turns a row's dP into dS.
  void differentiate_scores(Index index, Range tile) {
    T* gradients = score_gradients_.row(index);
    for (Index key = 0; key < tile.size(); key += lanes<T>) {
      store(gradients + key, load(weights_.row(index) + key) * (load(gradients + key) - deltas_[index]));
    }
    if (plan_.dbias) {
      Strided dbias = row_of(plan_.dbias, rows_[index], &Row::query).from(0, tile.begin);
      dbias.data += cell_.bias_copy;
      add_to_row(gradients, tile.size(), 1, dbias);
    }
    for (Index key = 0; mod_derivatives_ != nullptr && key < tile.size(); key += lanes<T>) {
      const Vec<T> gradient = load(gradients + key);
      store(gradients + key, gradient == T{0} ? Vec<T>{} : gradient * load(mod_derivatives_ + key));
    }
  }

  static void add_to_row(const T* terms, Index count, T factor, const Strided& row) {
    for (std::byte* sum = row.data; count > 0; --count, sum += row.column_stride) {
      write(sum, read<T>(sum) + *terms++ * factor);
    }
  }

  /// dK = dSᵀ·Q or dV = Pᵀ·dO, straight into the caller's memory if it has the kernel's type and layout.
  void write_sums_over_rows(Tile<T> weights, Tile<T> rows, const Operand& gradient, Range tile, Index columns) {
    if (!gradient) return;
    const Strided destination = keys_from(gradient, tile.begin);
    const bool in_place = columns == rows.stride && Transfer<T>::can_read_in_place(destination, Walk::along_rows);
    const Tile<T> sums =
        in_place ? Tile<T>{reinterpret_cast<T*>(destination.data), destination.row_stride / Index{sizeof(T)}}
                 : scratch_;
    sum_over_rows(weights, rows, count_, sums, tile.size());
    if (!in_place) Transfer<T>::store_rows(sums, tile.size(), columns, 1, destination);
  }

  void clear_dk_and_dv(Range keys) {
    if (keys.empty()) return;
    __builtin_memset(scratch_.data, 0, scratch_.stride * sizeof(T));
    const Tile<T> zeros{scratch_.data, 0};
    if (plan_.dk) Transfer<T>::store_rows(zeros, keys.size(), problem_.head_size, 1, keys_from(plan_.dk, keys.begin));
    if (plan_.dv) Transfer<T>::store_rows(zeros, keys.size(), problem_.value_size, 1, keys_from(plan_.dv, keys.begin));
  }

  void write_dq() {
    const auto scale = static_cast<T>(problem_.scale);
    for (Index index = 0; index < count_; ++index) {
      const Strided dq = row_of(plan_.dq, rows_[index], &Row::query);
      if (problem_.selected_queries != nullptr) {
        add_to_row(dq_.row(index), problem_.head_size, scale, dq);
      } else {
        Transfer<T>::store_rows(dq_.from(index), 1, problem_.head_size, scale, dq);
      }
    }
  }

  const BackwardPlan& plan_;
  const ScannedProblem& problem_;
  Index count_;
  FewRows<T> few_rows_;
  Tile<T> output_gradients_, own_dq_, weights_, score_gradients_, scratch_;
  T* mod_derivatives_;
  Cell cell_;
  Unit unit_{};
  Tile<T> dq_{};
  Row* rows_;
  Softmax<T>* softmaxes_;
  T *deltas_, *ones_;
  Stream keys_, values_;
  ByteRanges ranges_[2];
};

}  // namespace

template <class T>
void decode_backward(const BackwardPlan& plan, const BackwardSchedule& schedule, Worker& worker) {
  run_cells<DecodeBackward<T>>(plan, schedule, worker);
}

template void decode_backward<float>(const BackwardPlan&, const BackwardSchedule&, Worker&);
template void decode_backward<double>(const BackwardPlan&, const BackwardSchedule&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
