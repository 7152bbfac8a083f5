// Writes the attention weights themselves, [rows × keys]. An earlier pass over the same scores has left each row's
// maximum m and sum l, so every tile of P = e^(S − m) / l is final when it is computed.
//
// Memory traffic: q is read once, and k once for each block of rows. Writing the weights sets the time.
#include "engine/cpu/kernels/forward/task.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/scores/query_block.h"
#include "engine/cpu/kernels/simd/elementary.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
void weights(const ForwardPlan& plan, Worker& worker) {
  constexpr Index width = panel_width<T>;
  const ScannedProblem& problem = plan.problem;
  QueryBlock<T> block(problem, plan.block_rows, forward_tile_keys, worker);
  const Tile<T> scratch_keys = take_padded<T>(worker, forward_tile_keys, problem.head_size);
  const Tile<T> tile_weights{worker.take<T>(forward_tile_keys * width), width};
  T* shifts = worker.take<T>(plan.block_rows);
  T* factors = worker.take<T>(plan.block_rows);
  Prefetcher nothing;

  for (Index index = 0; worker.next(index);) {
    const ForwardTask task = forward_task(plan, index);
    block.describe(task.unit, task.rows);
    block.load_queries();
    block.load_statistics(plan.results.statistics, shifts, factors);
    for (Index row = 0; row < block.row_count(); ++row) factors[row] *= static_cast<T>(problem.dropout.kept_scale);
    const Source all_keys = keys_of(problem, task.unit);

    for_each_tile({0, problem.keys}, forward_tile_keys, [&](Range tile) {
      const Range staged = intersect(tile, block.keys());
      const Tile<T> k = staged.empty() ? scratch_keys
                                       : Transfer<T>::stage(all_keys.from(staged.begin), staged.size(),
                                                            problem.head_size, scratch_keys);
      block.prepare_dropout(tile);
      for (const Panel<T>& panel : block) {
        const Visible visible = block.visible(panel, tile);
        const Range keys = visible.keys;
        if (keys.size() < tile.size()) __builtin_memset(tile_weights.data, 0, tile.size() * width * sizeof(T));
        if (!keys.empty()) {
          const Tile<T> scores = tile_weights.from(keys.begin - tile.begin);
          block.score(panel, visible, k.from(keys.begin - staged.begin), scores, nothing);
          for (Index lane = 0; lane < panel.width; lane += lanes<T>) {
            const Vec<T> shift = load(shifts + panel.first + lane);
            for (Index key = 0; key < keys.size(); ++key) {
              store(scores.row(key) + lane, exponential(load(scores.row(key) + lane) - shift));
            }
            block.drop(panel.first + lane, keys, scores.data + lane);
          }
        }
        Transfer<T>::store_panel(tile_weights, tile.size(), factors + panel.first,
                                 block.rows_of(plan.results.output, panel, &Row::slot, tile.begin));
      }
      return !worker.stopped();
    });
  }
}

template void weights<float>(const ForwardPlan&, Worker&);
template void weights<double>(const ForwardPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
