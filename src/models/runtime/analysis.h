// What running a graph needs to know about it, worked out once.
#pragma once

#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "models/language/graph.h"

namespace headwise::runtime {

using language::Activation;
using language::Graph;
using language::Node;
using language::NodeId;
namespace op = language::op;

struct InputRole {
  NodeId node;
  bool is_sequence;
  /// Of token ids; 0 for numbers.
  Index vocabulary = 0;
  Index max_length = std::numeric_limits<std::int32_t>::max();
  /// Whether its trailing padding reaches no result but its own, so that it need not be computed.
  bool hides_padding = false;
};

struct NodeRole {
  /// The input that it takes its length from. It has none after pooling or flattening.
  std::optional<std::size_t> stream;
  /// For each position of its stream, or else for each sample.
  Index rows = 1;
  Index readers = 0;
  NodeId last_reader = 0;
  bool needs_gradient = false;
  /// Its kernel also computes the next node: a dense layer's activation, or the norm of a sum.
  bool computes_next = false;
};

struct GraphAnalysis {
  explicit GraphAnalysis(const Graph& graph);

  std::vector<InputRole> inputs;
  std::vector<NodeRole> nodes;
  /// Pairs of inputs that are added, and so must be equally long.
  std::vector<std::pair<std::size_t, std::size_t>> equal_lengths;
  /// What the loss reads: the output, or the logits before its softmax or sigmoid.
  NodeId scored;
  bool from_logits = true;
  /// Whether the output is a sequence in which no position depends on a later one.
  bool is_causal = false;
};

template <class Operation>
[[nodiscard]] const Operation* operation_of(const Node& node) {
  return std::get_if<Operation>(&node.operation);
}

[[nodiscard]] inline bool predicts_classes(const Graph& graph) {
  return graph.training.loss <= layers::Loss::categorical_crossentropy;
}

}  // namespace headwise::runtime
