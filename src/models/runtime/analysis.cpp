#include "models/runtime/analysis.h"

#include <algorithm>

namespace headwise::runtime {
namespace {

bool is_activation(const Node& node, Activation function) {
  const auto* activation = operation_of<Activation>(node);
  return activation != nullptr && *activation == function;
}

void choose_scored(const Graph& graph, GraphAnalysis& analysis) {
  const Node& output = graph.nodes[graph.output];
  if (graph.training.loss == layers::Loss::mean_squared_error) return;
  if (is_activation(output, Activation::sigmoid) ||
      (predicts_classes(graph) && is_activation(output, Activation::softmax))) {
    analysis.scored = output.inputs[0];
  } else {
    analysis.from_logits = !graph.gives_probabilities();
  }
}

void follow_streams(const Graph& graph, NodeId id, GraphAnalysis& analysis) {
  const Node& node = graph.nodes[id];
  const std::optional<std::size_t> stream = analysis.nodes[node.inputs[0]].stream;
  if (!stream) return;
  InputRole& input = analysis.inputs[*stream];
  if (node.shape.size() > 1) analysis.nodes[id].stream = stream;
  if (const auto* embedding = operation_of<op::Embedding>(node)) {
    input.hides_padding = input.vocabulary == 0 || input.hides_padding;
    input.vocabulary = input.vocabulary == 0 ? embedding->vocabulary : smaller(input.vocabulary, embedding->vocabulary);
  }
  if (const auto* positions = operation_of<op::Positions>(node))
    input.max_length = smaller(input.max_length, positions->max_length);
  if (operation_of<op::Pooling>(node) == nullptr && node.padding != input.node) input.hides_padding = false;
  const std::size_t other = analysis.nodes[node.inputs.back()].stream.value_or(*stream);
  if (operation_of<op::Add>(node) != nullptr && other != *stream) {
    analysis.equal_lengths.emplace_back(*stream, other);
    input.hides_padding = analysis.inputs[other].hides_padding = false;
  }
}

bool is_causal(const Graph& graph, const GraphAnalysis& analysis) {
  const std::optional<std::size_t> stream = analysis.nodes[graph.output].stream;
  const auto looks_ahead = [&](const Node& node) {
    if (node.inputs.empty() || analysis.nodes[node.inputs.back()].stream != stream) return false;
    const auto* attention = operation_of<op::Attention>(node);
    return attention != nullptr && !attention->causal;
  };
  return stream && analysis.equal_lengths.empty() && std::ranges::none_of(graph.nodes, looks_ahead);
}

}  // namespace

GraphAnalysis::GraphAnalysis(const Graph& graph) : nodes(graph.nodes.size()), scored(graph.output) {
  choose_scored(graph, *this);
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    NodeRole& role = nodes[id];
    role.last_reader = id;
    role.needs_gradient = !node.weights.empty();
    if (node.shape.size() > 2) role.rows = language::element_count({node.shape.begin() + 1, node.shape.end() - 1});
    for (const NodeId input : node.inputs) {
      ++nodes[input].readers;
      nodes[input].last_reader = id;
      role.needs_gradient = role.needs_gradient || nodes[input].needs_gradient;
    }
    const auto* input = operation_of<op::Input>(node);
    if (input == nullptr) {
      follow_streams(graph, id, *this);
      continue;
    }
    if (input->tokens || node.shape.size() > 1) role.stream = inputs.size();
    inputs.push_back({id, role.stream.has_value()});
  }
  for (const NodeId kept : {scored, graph.output}) nodes[kept].last_reader = graph.nodes.size();
  for (NodeId id = 0; id + 1 < graph.nodes.size(); ++id) {
    const Node& next = graph.nodes[id + 1];
    const bool activates = operation_of<op::Dense>(graph.nodes[id]) != nullptr &&
                           operation_of<Activation>(next) != nullptr && !is_activation(next, Activation::softmax);
    const bool normalizes =
        operation_of<op::Add>(graph.nodes[id]) != nullptr && operation_of<op::LayerNorm>(next) != nullptr;
    nodes[id].computes_next = (activates || normalizes) && next.inputs[0] == id && id != scored;
  }
  is_causal = runtime::is_causal(graph, *this);
}

}  // namespace headwise::runtime
