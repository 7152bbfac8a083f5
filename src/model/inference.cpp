#include "model/inference.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"

namespace headwise::model {

std::vector<Index> first_indices(Index count) {
  std::vector<Index> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

Metrics metrics_of(const Graph& graph, const nn::Tally& tally) {
  if (tally.rows == 0) fail("every token of the data is padding, which mask_zero hides from the loss");
  const auto rows = static_cast<double>(tally.rows);
  if (graph.training.loss == nn::Loss::mean_squared_error) return {tally.loss / rows, std::nullopt};
  return {tally.loss / rows, tally.correct / rows};
}

Sweep::Sweep(const Setting& setting, Purpose purpose, std::vector<Index> samples, double other_bytes,
             const Context& context)
    : samples_(std::move(samples)),
      parts_(part_count(setting, std::ssize(samples_))),
      crew_(setting, purpose, ceil_div(std::ssize(samples_), larger(parts_, 1)), parts_, other_bytes, context),
      parts_at_once_(16 * Index{crew_.team().threads()}) {}

Part Sweep::part(Index index) const {
  const Range range = part_range(index, parts_, std::ssize(samples_));
  return {std::span(samples_).subspan(range.begin, range.size())};
}

nn::Tally score(Sweep& sweep, const Progress& progress) {
  nn::Tally total;
  const auto score_part = [](Pass& pass, const Part& part, Team& team) {
    pass.forward(part, team);
    return pass.score(0, team);
  };
  sweep.run<nn::Tally>(score_part, [&](const nn::Tally& tally) { total += tally; }, progress);
  return total;
}

Array predict(const State& state, const Samples& samples, const Context& context, const Progress& progress) {
  const Setting setting(state, samples);
  Array result{output_shape(state, samples), {}};
  const Index size = element_count(result.shape);
  Sweep sweep(setting, Purpose::predict, first_indices(samples.count), static_cast<double>(size) * sizeof(float),
              context);
  result.values.resize(size);
  const NodeRole& role = state.anatomy.nodes[state.graph.output];
  const bool length_first = role.stream && !state.graph.batch_first;
  if (length_first) std::swap(result.shape[0], result.shape[1]);
  const Index rows = rows_of(state, samples, state.graph.output);
  const auto predict_part = [&](Pass& pass, const Part& part, Team& team) {
    pass.forward(part, team);
    const Matrix& output = pass.output();
    for (Index row = 0; row < output.rows; ++row) {
      const Index sample = part.samples[row / rows];
      const Index inner = row % rows;
      const Index place = length_first ? (inner / role.rows * samples.count + sample) * role.rows + inner % role.rows
                                       : sample * rows + inner;
      std::copy_n(output.row(row), output.columns, &result.values[place * output.columns]);
    }
    return 0;
  };
  sweep.run<int>(predict_part, [](int) {}, progress);
  return result;
}

Metrics evaluate(const State& state, const Samples& samples, const Context& context, const Progress& progress) {
  const Setting setting(state, samples);
  Sweep sweep(setting, Purpose::score, first_indices(samples.count), 0, context);
  return metrics_of(state.graph, score(sweep, progress));
}

}  // namespace headwise::model
