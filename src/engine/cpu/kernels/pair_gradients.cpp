#include "engine/cpu/kernels/pair_gradients.h"

namespace headwise::cpu::HEADWISE_ISA {

using Pairs = Pack<Packing::bfloat16>;

PairGradients::PairGradients(const BackwardPlan& plan, Index most_keys, Worker& worker)
    : kind_(plan.products.others),
      problem_(plan.problem),
      spare_pairs_(take_column_pairs(kind_, most_keys, problem_.value_size, worker)),
      score_gradients_{worker.take<float>(backward_tile_keys / 2 * panel_width<float>), panel_width<float>},
      keys_(kind_, most_keys, problem_.head_size, worker) {}

void PairGradients::load_values(const Strided& v, Index count, Tile<float> spare) {
  values_ = stage_bfloat16_pairs(*kind_, v, count, problem_.value_size, spare, spare_pairs_);
}

void PairGradients::load_keys(Tile<float> k, Index count) {
  Pairs::rows(k, count, problem_.head_size, keys_.room_from(0));
  keys_.finish({0, count});
}

void PairGradients::weight_gradients(Product<float> product, Index skip, Prefetcher& prefetcher) const {
  product.a = values_.from(skip);
  product.depth = kind_->depth_of(product.depth);
  run_pairs(*kind_, product, prefetcher);
}

void PairGradients::add_to_dq(Product<float> product, Index skip, Prefetcher& prefetcher) const {
  const Index lead = skip % kind_->step();
  const Index depth = kind_->depth_of(lead + product.depth);
  clear_rows(score_gradients_, {0, lead / 2}, product.width);
  Pairs::rows(product.b, product.depth, product.width, score_gradients_.from(lead / 2), lead % 2);
  clear_rows(score_gradients_, {ceil_div(lead + product.depth, 2), depth}, product.width);
  // dS is 0 past each stair, so a stair may end in the middle of a pair.
  Index stairs[tile_vectors] = {};
  if (product.stairs != nullptr) {
    for (Index v = 0; v < product.width / lanes<float>; ++v) stairs[v] = kind_->depth_of(lead + product.stairs[v]);
    product.stairs = stairs;
  }
  product.b = score_gradients_;
  product.depth = depth;
  keys_.multiply(skip - lead, product, prefetcher);
}

void PairGradients::add_over_rows(Product<float> product, Prefetcher& prefetcher) const {
  // The lane after an odd last row repeats that row.
  for (Index key = 0; product.depth % 2 != 0 && key < product.rows; ++key) product.a.row(key)[product.depth] = 0;
  Pairs::columns(product.a, product.rows, product.depth, product.a);
  product.depth = kind_->depth_of(product.depth);
  run_pairs(*kind_, product, prefetcher);
}

}  // namespace headwise::cpu::HEADWISE_ISA
