// Grows a graph one primitive at a time, within the limits. It knows shapes and weights, but no syntax.
#pragma once

#include <map>

#include "models/language/graph.h"
#include "models/language/source.h"

namespace headwise::language {

class Builder {
 public:
  explicit Builder(Source& source) : source_(source) {}

  /// The nodes that follow belong to a new layer, and errors point to `at`.
  void begin_layer(std::string_view type, Location at);

  /// The nodes that follow belong to the layer's next transformer block.
  void begin_block() { block_ = block_ ? *block_ + 1 : 0; }

  /// An input is a layer of its own, listed before the current one.
  NodeId input(const std::string& name, const Shape& shape, bool tokens);

  /// Gives an input this length, if its own is free and nothing has read it yet. Returns whether it has it now.
  bool fix_length(NodeId input, Index length);

  NodeId embedding(NodeId tokens, Index vocabulary, Index width, bool mask_zero);
  NodeId positions(NodeId x, const op::Positions& positions);
  NodeId attention(NodeId x, std::optional<NodeId> context, const op::Attention& attention);
  NodeId layer_norm(NodeId x, double epsilon);
  NodeId dense(NodeId x, Index units, bool use_bias, op::Activation function);
  NodeId activation(NodeId x, op::Activation function);
  NodeId dropout(NodeId x, double rate);
  NodeId add(NodeId x, NodeId skipped);
  NodeId pool(NodeId x, op::Pooling pooling);
  NodeId flatten(NodeId x);

  /// Applies an embedding or positions again, with the same weights.
  NodeId repeat(NodeId original, NodeId x);

  /// Applies the embedding and positions that the main input goes through, with the same weights, to `tokens`.
  NodeId embed_like_main_input(NodeId tokens);

  /// Throws unless `x` holds numbers, and returns the size of its last axis.
  [[nodiscard]] Index width_of(NodeId x) const;
  [[nodiscard]] bool holds_tokens(NodeId x) const;
  [[nodiscard]] const Node& node(NodeId id) const { return graph_.nodes[id]; }
  [[nodiscard]] Graph& graph() { return graph_; }

 private:
  NodeId append(const Operation& operation, const std::vector<NodeId>& inputs, const Shape& shape,
                const std::vector<Weight>& weights = {});
  void check_sequence(NodeId x) const;
  void check_length(NodeId x, const op::Positions& positions) const;

  Source& source_;
  Graph graph_;
  Location at_ = 0;
  std::size_t layer_ = 0;
  std::optional<Index> block_;
  Index nodes_in_layer_ = 0;
  std::map<std::string, Index> layers_of_type_;
  Index parameters_ = 0;
  Index activations_ = 0;
};

}  // namespace headwise::language
