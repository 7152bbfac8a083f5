#include "models/runtime/pruning.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "models/language/graph.h"

namespace headwise::runtime {
namespace {

using Scores = std::map<NodeId, std::vector<double>>;

constexpr std::string_view pruned_notice =
    "# Heads have been pruned from this network. The model's graph has those that are left.\n";

const op::Attention& attention_at(const Graph& graph, NodeId id) {
  return std::get<op::Attention>(graph.nodes[id].operation);
}

Index group_size(const Graph& graph, NodeId id) {
  return attention_at(graph, id).heads / attention_at(graph, id).kv_heads;
}

/// The output's projection has the groups in its rows, and the others in their columns.
void copy_groups(const Matrix& from, const Matrix& to, std::string_view name, const std::vector<Index>& groups) {
  const Index count = std::ssize(groups);
  for (Index index = 0; index < count; ++index) {
    if (name.ends_with("output_weight")) {
      const Index rows = to.rows / count;
      std::copy_n(from.row(groups[index] * rows), rows * from.stride(), to.row(index * rows));
      continue;
    }
    const Index columns = to.columns / count;
    for (Index row = 0; row < to.rows; ++row)
      std::copy_n(from.row(row) + groups[index] * columns, columns, to.row(row) + index * columns);
  }
}

/// For each of a layer's groups, the sum over samples of |heads · gradient|. Both are [samples, heads, length, size].
std::vector<double> group_slopes(const op::Attention& layer, const TensorView& heads, const TensorView& gradient) {
  std::vector<double> sums(layer.kv_heads);
  const Index rows = layer.heads / layer.kv_heads * heads.shape[2];
  for (Index group = 0; group < heads.shape[0] * layer.kv_heads; ++group) {
    double slope = 0;
    for (Index row = group * rows; row < (group + 1) * rows; ++row) {
      const auto* values = reinterpret_cast<const float*>(slice_address(heads, 3, row));
      slope = std::inner_product(values, values + heads.shape[3],
                                 reinterpret_cast<const float*>(slice_address(gradient, 3, row)), slope);
    }
    sums[group % layer.kv_heads] += std::abs(slope);
  }
  return sums;
}

Groups all_groups(const Graph& graph) {
  Groups groups;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (const auto* attention = operation_of<op::Attention>(graph.nodes[id]))
      groups[id] = first_indices(attention->kv_heads);
  }
  return groups;
}

/// For each group, the mean over samples of |∂loss/∂ξ|, where ξ scales its output. Each layer's have norm 1.
Scores sensitivities(const State& state, const Samples& samples, const Context& context, const Progress& progress) {
  Scores total;
  for (const auto& [node, groups] : all_groups(state.graph)) total[node].resize(groups.size());
  const auto measure = [&](Pass& pass, MicroBatch batch, Team& team) {
    Scores scores;
    batch.on_heads_gradient = [&](NodeId node, const TensorView& heads, const TensorView& gradient) {
      scores[node] = group_slopes(attention_at(state.graph, node), heads, gradient);
    };
    pass.forward(batch, team);
    pass.score(1, team);
    pass.backward(nullptr, team);
    return scores;
  };
  const auto gather = [&](const Scores& part) {
    for (const auto& [node, sums] : part) std::ranges::transform(sums, total[node], total[node].begin(), std::plus());
  };
  const Workload workload(state, samples, context);
  SampleLoop(workload, Mode::differentiate, first_indices(samples.count), 0, context)
      .run<Scores>(measure, gather, progress);
  for (auto& [node, sums] : total) {
    const double norm = std::sqrt(std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0));
    if (!std::isfinite(norm)) fail<std::runtime_error>("the loss's gradient is not finite, so heads cannot be ranked");
    for (double& sum : sums) sum = norm > 0 ? sum / norm : 0;
  }
  return total;
}

/// Removes the weakest groups until `goal` heads are left or just passed, but never below `min_heads`. Returns how many
/// are.
Index remove_weakest(const Graph& graph, const Scores& scores, Index heads, Index goal, Index min_heads, Groups& kept) {
  std::vector<std::tuple<double, NodeId, Index>> ranked;
  for (const auto& [node, groups] : kept) {
    for (std::size_t place = 0; place < groups.size(); ++place)
      ranked.emplace_back(scores.at(node)[place], node, groups[place]);
  }
  std::ranges::sort(ranked);
  for (const auto& [score, node, group] : ranked) {
    if (heads <= goal || kept[node].size() == 1 || heads - group_size(graph, node) < min_heads) continue;
    std::erase(kept[node], group);
    heads -= group_size(graph, node);
  }
  return heads;
}

}  // namespace

State with_groups(const State& state, const Groups& kept) {
  Graph outline = state.graph;
  for (const auto& [id, groups] : kept) {
    auto& attention = std::get<op::Attention>(outline.nodes[id].operation);
    attention.heads = group_size(state.graph, id) * std::ssize(groups);
    attention.kv_heads = std::ssize(groups);
  }
  State result(language::rebuilt(outline));
  result.seed = state.seed;
  result.source = state.source;
  result.language = state.language;
  result.history = state.history;
  result.moments.steps = state.moments.steps;
  if (state.moments.steps > 0) result.moments.prepare(state.graph.training.optimizer, result.layout.size());
  const auto copy_all = [&](const Buffer<float>& source, const Buffer<float>& destination) {
    for (NodeId id = 0; id < outline.nodes.size() && !destination.empty(); ++id) {
      for (const std::size_t weight : outline.nodes[id].weights) {
        const Matrix from = state.layout.matrix(source.data(), weight);
        const Matrix to = result.layout.matrix(destination.data(), weight);
        if (from.rows == to.rows && from.columns == to.columns) {
          std::copy_n(from.data, from.size(), to.data);
        } else {
          copy_groups(from, to, outline.weights[weight].name, kept.at(id));
        }
      }
    }
  };
  copy_all(state.weights, result.weights);
  copy_all(state.moments.first, result.moments.first);
  copy_all(state.moments.second, result.moments.second);
  return result;
}

Pruned prune(const State& state, const Samples& samples, Index keep, const Context& context, const Progress& progress) {
  Pruned result{with_groups(state, {}), all_groups(state.graph)};
  Index total = 0;
  Index min_heads = 0;
  for (const auto& [node, groups] : result.kept) {
    total += attention_at(state.graph, node).heads;
    min_heads += group_size(state.graph, node);
  }
  if (total == 0) fail("the network ", state.graph.name, " has no attention heads");
  if (keep < min_heads || keep > total) {
    fail("keep is ", keep, "; expected ", min_heads, " to ", total, ": the model has ", total,
         " heads, and each of its ", result.kept.size(), " attention layers keeps at least one head or group");
  }
  const Index step = ceil_div(total, 10);
  for (Index left = total; left > keep;) {
    const auto report = [&](Index done, Index count) {
      if (progress) progress((total - left) * count + smaller(step, left - keep) * done, (total - keep) * count);
    };
    const Index before = left;
    left = remove_weakest(state.graph, sensitivities(result.state, samples, context, report), left, left - step, keep,
                          result.kept);
    if (left == before) break;
    result.state = with_groups(state, result.kept);
    if (!state.source.starts_with(pruned_notice)) result.state.source.insert(0, pruned_notice);
  }
  return result;
}

}  // namespace headwise::runtime
