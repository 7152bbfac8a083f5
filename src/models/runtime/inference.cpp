#include "models/runtime/inference.h"

#include <algorithm>
#include <numeric>

#include "engine/core/fail.h"

namespace headwise::runtime {

std::vector<Index> first_indices(Index count) {
  std::vector<Index> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

Metrics metrics_of(const Graph& graph, const layers::LossTotals& totals) {
  if (totals.rows == 0) fail("every token of the data is padding, which mask_zero hides from the loss");
  const auto rows = static_cast<double>(totals.rows);
  if (graph.training.loss == layers::Loss::mean_squared_error) return {totals.loss / rows, std::nullopt};
  return {totals.loss / rows, totals.correct / rows};
}

SampleLoop::SampleLoop(const Workload& workload, Mode mode, std::vector<Index> samples, double other_bytes,
                       const Context& context)
    : samples_(std::move(samples)),
      boundaries_(MicroBatches(workload, mode).sort_and_cut(samples_)),
      micro_batches_(std::ssize(boundaries_) - 1),
      parallel_(workload, mode, capacity_for(boundaries_), micro_batches_, other_bytes, context),
      micro_batches_at_once_(16 * Index{parallel_.team().threads()}) {}

layers::LossTotals score(SampleLoop& loop, const Progress& progress) {
  layers::LossTotals total;
  const auto score_micro_batch = [](Pass& pass, const MicroBatch& micro_batch, Team& team) {
    pass.forward(micro_batch, team);
    return pass.score(0, team);
  };
  loop.run<layers::LossTotals>(score_micro_batch, [&](const layers::LossTotals& totals) { total += totals; }, progress);
  return total;
}

Array predict(const State& state, const Samples& samples, const Context& context, const Progress& progress) {
  const Workload workload(state, samples, context);
  Array result{output_shape(state, samples), {}};
  const Index size = element_count(result.shape);
  SampleLoop loop(workload, Mode::predict, first_indices(samples.count), static_cast<double>(size) * sizeof(float),
                  context);
  result.values.resize(size);
  const NodeRole& role = state.analysis.nodes[state.graph.output];
  const bool length_first = role.stream && !state.graph.batch_first;
  if (length_first) std::swap(result.shape[0], result.shape[1]);
  const Index rows = rows_of(state, samples, state.graph.output);
  const auto predict_micro_batch = [&](Pass& pass, const MicroBatch& micro_batch, Team& team) {
    pass.forward(micro_batch, team);
    const Matrix& output = pass.output();
    for (Index row = 0; row < output.rows; ++row) {
      const Index sample = micro_batch.samples[row / rows];
      const Index inner = row % rows;
      const Index place = length_first ? (inner / role.rows * samples.count + sample) * role.rows + inner % role.rows
                                       : sample * rows + inner;
      std::copy_n(output.row(row), output.columns, &result.values[place * output.columns]);
    }
    return 0;
  };
  loop.run<int>(predict_micro_batch, [](int) {}, progress);
  return result;
}

Metrics evaluate(const State& state, const Samples& samples, const Context& context, const Progress& progress) {
  const Workload workload(state, samples, context);
  SampleLoop loop(workload, Mode::score, first_indices(samples.count), 0, context);
  return metrics_of(state.graph, score(loop, progress));
}

}  // namespace headwise::runtime
