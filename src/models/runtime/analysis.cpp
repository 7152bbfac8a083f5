#include "models/runtime/analysis.h"

#include <algorithm>

namespace headwise::runtime {
namespace {

/// A cross-entropy reads the logits before a last softmax or sigmoid, which is more accurate.
void choose_scored(const Graph& graph, GraphAnalysis& analysis) {
  const Node& output = graph.nodes[graph.output];
  if (graph.training.loss == layers::Loss::mean_squared_error) return;
  if (output.applies(Activation::sigmoid) || (predicts_classes(graph) && output.applies(Activation::softmax))) {
    analysis.scored = output.inputs[0];
  } else {
    analysis.from_logits = !graph.gives_probabilities();
  }
}

/// Gives a node the stream of its first input, and notes what the node demands of that stream's input.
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
  if (!node.is<op::Pooling>() && node.padding != input.node) input.hides_padding = false;
  const std::size_t other = analysis.nodes[node.inputs.back()].stream.value_or(*stream);
  if (node.is<op::Add>() && other != *stream) {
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
    const bool activates =
        graph.nodes[id].is<op::Dense>() && next.is<Activation>() && !next.applies(Activation::softmax);
    const bool normalizes = graph.nodes[id].is<op::Add>() && next.is<op::LayerNorm>();
    nodes[id].computes_next = (activates || normalizes) && next.inputs[0] == id && id != scored;
  }
  is_causal = runtime::is_causal(graph, *this);
}

}  // namespace headwise::runtime
