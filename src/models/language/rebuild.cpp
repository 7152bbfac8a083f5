#include "models/language/graph.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "models/language/builder.h"
#include "models/language/layers.h"
#include "models/language/limits.h"

namespace headwise::language {
namespace {

void require(bool holds, const Node& node) {
  if (!holds) fail("its graph is inconsistent at ", node.name);
}

/// Feeds the nodes of an untrusted graph to a Builder, after checking what the language would have made sure of.
class Replay {
 public:
  Replay(const Graph& outline, Builder& builder) : outline_(outline), builder_(builder) {}

  void add(NodeId id) {
    node_ = &outline_.nodes[id];
    require(std::ranges::all_of(node_->inputs, [&](NodeId input) { return input < id; }) && !node_->shape.empty(),
            *node_);
    if (node_->is<op::Input>()) {
      add_input(id);
      return;
    }
    const std::size_t inputs = node_->inputs.size();

    require(node_->is<op::Add>() ? inputs == 2 : inputs == 1 || (inputs == 2 && node_->is<op::Attention>()), *node_);
    require(node_->shape.back() > 0, *node_);
    begin_layer_of(*node_);
    if (std::exchange(block_, node_->block) != node_->block) builder_.begin_block();
    x_ = node_->inputs[0];
    const NodeId owner = node_->weights.empty() ? id : owners_.try_emplace(node_->weights[0], id).first->second;
    if (owner == id) {
      std::visit([&](const auto& operation) { build(operation); }, node_->operation);
    } else {
      share(owner);
    }
  }

 private:
  void begin_layer_of(const Node& node) {
    if (layer_ == node.layer) return;
    layer_ = node.layer;
    block_.reset();
    const LayerKind* kind = find_layer_kind(outline_.layers.at(node.layer).type);
    require(kind != nullptr, node);
    builder_.begin_layer(kind->names.front(), 0);
  }

  /// An input is declared within the layer of the next node that is not one.
  void add_input(NodeId id) {
    const Shape& shape = node_->shape;
    const bool tokens = std::get<op::Input>(node_->operation).tokens;
    const auto later = std::span(outline_.nodes).subspan(id + 1);
    const auto reads_it = [&](const Node& node) { return std::ranges::count(node.inputs, id) > 0; };
    const bool is_new = node_->name != "y" && input_names_.insert(node_->name).second;
    require(is_new && input_names_.size() <= max_inputs && std::ranges::any_of(later, reads_it), *node_);
    require(node_->inputs.empty() && shape.size() <= (tokens ? 1 : max_axes), *node_);
    require(std::find(shape.begin() + 1, shape.end(), free_length) == shape.end(), *node_);
    begin_layer_of(*std::ranges::find_if(later, [](const Node& node) { return !node.inputs.empty(); }));
    builder_.input(node_->name, shape, tokens);
  }

  /// Repeats the embedding or positions of `owner`, the first node with these weights.
  void share(NodeId owner) {
    const Node& original = builder_.node(owner);
    const bool embeds = original.is<op::Embedding>();
    const bool adds_positions = original.is<op::Positions>() && !builder_.holds_tokens(x_) &&
                                builder_.node(x_).shape.size() == 2 && builder_.width_of(x_) == original.shape.back();
    require(embeds ? builder_.holds_tokens(x_) : adds_positions, *node_);
    builder_.repeat(owner, x_);
  }

  void build(const op::Input& /*input*/) {}
  void build(const op::Embedding& embedding) {
    require(builder_.holds_tokens(x_), *node_);
    builder_.embedding(x_, embedding.vocabulary, node_->shape.back(), node_->padding.has_value());
  }
  void build(const op::Positions& positions) { builder_.positions(x_, positions); }
  void build(const op::Attention& attention) {
    require(attention.heads % attention.kv_heads == 0 && (!attention.rope || attention.key_dim % 2 == 0), *node_);
    builder_.attention(x_, node_->inputs.size() == 2 ? std::optional(node_->inputs[1]) : std::nullopt, attention);
  }
  void build(const op::LayerNorm& norm) { builder_.layer_norm(x_, norm.epsilon); }
  void build(const op::Dense& dense) { builder_.dense(x_, node_->shape.back(), dense.use_bias, Activation::linear); }
  void build(Activation function) { builder_.activation(x_, function); }
  void build(const op::Dropout& dropout) { builder_.dropout(x_, dropout.rate); }
  void build(const op::Add& /*add*/) { builder_.add(x_, node_->inputs[1]); }
  void build(op::Pooling pooling) { builder_.pool(x_, pooling); }
  void build(const op::Flatten& /*flatten*/) { builder_.flatten(x_); }

  const Graph& outline_;
  Builder& builder_;
  std::optional<std::size_t> layer_;
  std::optional<Index> block_;
  std::map<std::size_t, NodeId> owners_;
  std::set<std::string> input_names_;
  const Node* node_ = nullptr;
  NodeId x_ = 0;
};

}  // namespace

Graph rebuilt(const Graph& outline) {
  if (outline.nodes.empty()) fail("its graph is empty");
  Source source("its graph", "");
  Builder builder(source);
  Replay replay(outline, builder);
  for (NodeId id = 0; id < outline.nodes.size(); ++id) replay.add(id);
  Graph graph = std::move(builder.graph());
  graph.name = outline.name;
  graph.output = graph.nodes.size() - 1;
  graph.batch_first = outline.batch_first;
  graph.training = outline.training;
  return graph;
}

}  // namespace headwise::language
