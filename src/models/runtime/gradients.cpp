#include "models/runtime/gradients.h"

#include <algorithm>
#include <cmath>

namespace headwise::runtime {

BatchGradients::BatchGradients(const State& state, Index accumulators) : layout_(state.layout) {
  for (Index index = 0; index < accumulators; ++index) {
    accumulators_.push_back(Buffer<float>::zeros(index == 0 ? layout_.size() : layout_.dense_size()));
    if (index > 0) other_accumulators_.push_back(accumulator(index));
  }
  for (NodeId id = 0; id < state.graph.nodes.size(); ++id) {
    const Node& node = state.graph.nodes[id];
    if (node.weights.empty() || !layout_.is_table(node.weights[0])) continue;
    lookups_[id] = {node.weights[0], state.analysis.nodes[id].rows};
  }
  constexpr Index run = 8192;
  for (std::size_t weight = 0; weight < state.graph.weights.size(); ++weight) {
    if (!layout_.is_table(weight)) continue;
    // Each share reads all the ids, so there are few.
    const layers::Matrix table = state.weight(weight);
    const Index step = larger(ceil_div(table.rows, 16), ceil_div(run, table.stride()));
    for (Index index = 0; index * step < table.rows; ++index)
      shares_.push_back({weight, piece(index, step, table.rows)});
  }
  for (Index index = 0; index * run < layout_.dense_size(); ++index) {
    shares_.push_back({std::nullopt, piece(index, run, layout_.dense_size())});
  }
}

void BatchGradients::clear_tables(Index positions) {
  for (auto& [node, lookups] : lookups_) {
    const Index rows = positions * lookups.rows_per_position;
    if (rows > lookups.capacity) {
      lookups.capacity = rows + rows / 2;
      const Index size = element_count({lookups.capacity, layout_.matrix(total(), lookups.weight).stride()});
      check_memory(static_cast<double>(size) * sizeof(float), "a batch of this size");
      lookups.gradients = Buffer<float>::zeros(size);
      lookups.ids.reserve(lookups.capacity);
    }
    lookups.ids.assign(rows, -1);
  }
}

void BatchGradients::record_lookups(NodeId node, Index first_position, const layers::Matrix& gradient,
                                    const std::int32_t* ids, Index length, Team& team) {
  Lookups& lookups = lookups_.at(node);
  const Index first = first_position * lookups.rows_per_position;
  layers::copy(gradient, {{lookups.gradients.data() + first * gradient.stride(), gradient.rows, gradient.columns}},
               team);
  for (Index row = 0; row < gradient.rows; ++row) {
    lookups.ids[first + row] = ids != nullptr ? ids[row] : static_cast<std::int32_t>(row % length);
  }
}

double BatchGradients::scatter(std::size_t table, Range rows) const {
  const layers::Matrix sums = layout_.matrix(total(), table);
  const layers::TrainingKernels& kernels = layers::kernels();
  std::fill(sums.row(rows.begin), sums.row(rows.end), 0.0F);
  for (const auto& [node, lookups] : lookups_) {
    if (lookups.weight != table) continue;
    const float* gradient = lookups.gradients.data();
    for (const std::int32_t id : lookups.ids) {
      if (rows.contains(id)) kernels.add(sums.row(id), gradient, sums.row(id), sums.columns);
      gradient += sums.stride();
    }
  }
  return kernels.sum_and_square(sums.row(rows.begin), nullptr, 0, 0, sums.slice(rows).size());
}

double BatchGradients::join(Index accumulators, Team& team) {
  const auto cost = layers::light_cost * static_cast<double>(layout_.size() + accumulators * layout_.dense_size());
  team.for_each(std::ssize(shares_), cost, [&](Index index) {
    Share& share = shares_[index];
    const Range range = share.range;
    share.squares = share.table ? scatter(*share.table, range)
                                : layers::kernels().sum_and_square(total(), other_accumulators_.data(),
                                                                   accumulators - 1, range.begin, range.size());
  });
  double squares = 0;
  for (const Share& share : shares_) squares += share.squares;
  return std::sqrt(squares);
}

}  // namespace headwise::runtime
