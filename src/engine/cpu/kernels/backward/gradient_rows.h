// What the backward pass knows of a block's rows, in the forms that its products read.
#pragma once

#include "engine/cpu/kernels/products/policy.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
class GradientRows {
 public:
  GradientRows(const BackwardPlan& plan, const QueryBlock<T>& block, GradientProducts<T>& products, Worker& worker);

  /// Loads the softmax's statistics, and the rows that dk and dv are sums of.
  void load_rows();
  /// Transposes dO, and sets delta = Σ O·dO − dlse. `first` counts the rows of all units. The sum is taken once, and
  /// kept for the row's later cells.
  void load_deltas(Index first, bool compute);

  /// q and dO, by rows. These and dOᵀ are packed as the products want them.
  [[nodiscard]] Tile<T> queries() const { return queries_; }
  [[nodiscard]] Tile<T> output_gradients() const { return output_gradients_; }
  [[nodiscard]] Tile<T> transposed_gradients(const Panel<T>& panel) const {
    return {transposed_gradients_ + panel.first * problem_.value_size, panel_width<T>};
  }

  /// For a vector of rows from `row` on.
  [[nodiscard]] Vec<T> shift(Index row) const { return load(shifts_ + row); }
  [[nodiscard]] Vec<T> reciprocal(Index row) const { return load(reciprocals_ + row); }
  [[nodiscard]] Vec<T> delta(Index row) const { return load(deltas_ + row); }

 private:
  const BackwardPlan& plan_;
  const ScannedProblem& problem_;
  const QueryBlock<T>& block_;
  GradientProducts<T>& products_;
  Tile<T> queries_, output_gradients_;
  T* transposed_gradients_;
  T *shifts_, *reciprocals_, *deltas_;
};

}  // namespace headwise::cpu::HEADWISE_ISA
