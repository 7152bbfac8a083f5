// The products as multiply-adds in the kernel's own type. Nothing is packed, and nothing is rounded to fewer bits.
#pragma once

#include "engine/cpu/kernels/products/policy.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
class FloatScores final : public ScoreProduct<T> {
 public:
  explicit FloatScores(const PolicyContext<T>& context) : block_(context.block), size_(context.problem.head_size) {}

  void load_queries() override { block_.load_queries(); }

  Tile<T> load_keys(const Source& k, Index count, Tile<T> scratch, Walk walk) override {
    return keys_ = Transfer<T>::stage(k, count, size_, scratch, walk);
  }

  void score(const Panel<T>& panel, const Visible& visible, Index skip, Tile<T> scores, Prefetcher& prefetcher,
             T* mod_derivatives) const override {
    block_.score(panel, visible, keys_.from(skip), scores, prefetcher, mod_derivatives);
  }

 private:
  QueryBlock<T>& block_;
  Index size_;
  Tile<T> keys_{};
};

/// ValueProduct::exponentiate, for policies that leave P as T.
template <class T>
Vec<T> exponentiate_in_place(const QueryBlock<T>& block, const Panel<T>& panel, const Visible& visible, Index lane,
                             T* scores, Vec<T> shift) {
  constexpr Index width = panel_width<T>;
  Vec<T> sum{};
  const Index count = visible.counts[lane / lanes<T>];
  for_each_exponential(scores, width, count, shift, [&](Index key, Vec<T> weight) HEADWISE_LAMBDA {
    store(scores + key * width, weight);
    sum += weight;
  });
  block.drop(panel.first + lane, visible.keys, scores);
  return sum;
}

template <class T>
class FloatValues final : public ValueProduct<T> {
 public:
  explicit FloatValues(const PolicyContext<T>& context) : block_(context.block), size_(context.problem.value_size) {}

  void load_values(const Source& v, Range tile, Tile<T> scratch) override {
    first_key_ = tile.begin;
    values_ = Transfer<T>::stage(v, tile.size(), size_, scratch);
  }

  Vec<T> exponentiate(const Panel<T>& panel, const Visible& visible, Index lane, T* scores, Vec<T> shift) override {
    return exponentiate_in_place(block_, panel, visible, lane, scores, shift);
  }

  void add_values(const Panel<T>& /*panel*/, const Visible& visible, Product<T>& product,
                  Prefetcher& prefetcher) override {
    product.a = values_.from(visible.keys.begin - first_key_);
    product.run_transposed(prefetcher);
  }

 private:
  const QueryBlock<T>& block_;
  Index size_, first_key_ = 0;
  Tile<T> values_{};
};

template <class T>
class FloatGradients final : public GradientProducts<T> {
 public:
  FloatGradients(const PolicyContext<T>& context, const BackwardPlan& plan)
      : plan_(plan),
        block_(context.block),
        scratch_{context.worker.template take<T>(2 * max_columns * panel_width<T>), panel_width<T>} {}

  /// Without v the result was the weights, which are as wide as the keys, so it takes them in parts.
  void sum_deltas(const Panel<T>& panel, Tile<T> output_gradients, T* deltas) override {
    const ScannedProblem& problem = plan_.problem;
    for_each_tile(problem.v ? Range{0, problem.value_size} : panel.any, max_columns, [&](Range part) {
      const auto load_part = [&](const Operand& operand, Tile<T> destination) {
        Transfer<T>::load_panel(block_.rows_of(operand, panel, &Row::slot, part.begin), panel.width, part.size(), 1,
                                destination);
        return destination;
      };
      const Tile<T> outputs = load_part(plan_.inputs.output, scratch_);
      const Tile<T> gradients = problem.v ? output_gradients.from(part.begin)
                                          : load_part(plan_.inputs.output_gradient, scratch_.from(max_columns));
      for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
        Vec<T> sum = load(deltas + lane);
        for (Index column = 0; column < part.size(); ++column) {
          sum = multiply_add(load(outputs.row(column) + lane), load(gradients.row(column) + lane), sum);
        }
        store(deltas + lane, sum);
      }
      return true;
    });
  }

  void load_values(const Strided& v, Index count, Tile<T> scratch) override {
    values_ = Transfer<T>::stage(v, count, plan_.problem.value_size, scratch, Walk::along_rows);
  }

  void load_keys(Tile<T> k, Index /*count*/) override { keys_ = k; }

  void weight_gradients(Product<T>& product, Index skip, Prefetcher& prefetcher) const override {
    product.a = values_.from(skip);
    product.run(prefetcher);
  }

  void add_to_dq(Product<T>& product, Index skip, Prefetcher& prefetcher) const override {
    product.a = keys_.from(skip);
    product.run_transposed(prefetcher);
  }

  void add_over_rows(Product<T>& product, Prefetcher& prefetcher) const override { product.run(prefetcher); }

 private:
  static constexpr Index max_columns = 128;

  const BackwardPlan& plan_;
  const QueryBlock<T>& block_;
  Tile<T> scratch_, keys_{}, values_{};
};

}  // namespace headwise::cpu::HEADWISE_ISA
