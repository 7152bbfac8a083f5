#include "models/language/builder.h"

#include <algorithm>

#include "models/language/limits.h"

namespace headwise::language {
namespace {

constexpr std::size_t max_nodes = 20 * max_layers;

/// MultiHeadAttention becomes multi_head_attention, and GlobalMaxPooling1D global_max_pooling1d.
std::string snake_case(std::string_view type) {
  std::string name;
  for (const char letter : type) {
    const bool capital = letter >= 'A' && letter <= 'Z';
    if (capital && !name.empty() && name.back() >= 'a') name += '_';
    name += capital ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return name;
}

Shape with_width(Shape shape, Index width) {
  shape.back() = width;
  return shape;
}

}  // namespace

void Builder::begin_layer(std::string_view type, Location at) {
  const std::string name = snake_case(type);
  layer_ = graph_.layers.size();
  graph_.layers.push_back({concatenate(name, '_', ++layers_of_type_[name]), std::string(type), {}});
  block_.reset();
  nodes_in_layer_ = 0;
  at_ = at;
}

NodeId Builder::input(const std::string& name, const Shape& shape, bool tokens) {
  const NodeId id = graph_.nodes.size();
  graph_.layers.insert(graph_.layers.begin() + static_cast<std::ptrdiff_t>(layer_), {name, "Input", {}, id});
  for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rbegin() + nodes_in_layer_; ++node) {
    if (node->layer == layer_) ++node->layer;
  }
  graph_.nodes.push_back(
      {.name = name, .operation = op::Input{tokens}, .inputs = {}, .shape = shape, .layer = layer_++});
  return id;
}

/// Adds a node with its weights to the current layer, and checks the limits. It has its first input's padding.
NodeId Builder::append(const Operation& operation, const std::vector<NodeId>& inputs, const Shape& shape,
                       const std::vector<Weight>& weights) {
  Layer& layer = graph_.layers[layer_];
  Node added{concatenate(layer.name, '.', nodes_in_layer_++),
             operation,
             inputs,
             shape,
             {},
             node(inputs[0]).padding,
             layer_,
             block_};
  for (const Weight& weight : weights) {
    added.weights.push_back(graph_.weights.size());
    graph_.weights.push_back({added.name + "." + weight.name, weight.shape});
    layer.parameters += element_count(weight.shape);
    parameters_ += element_count(weight.shape);
  }
  activations_ += element_count(shape);
  if (parameters_ > max_parameters)
    source_.error(at_, "this takes the network past the limit of ", max_parameters, " parameters");
  if (activations_ > max_activations)
    source_.error(at_, "this takes one sample past the limit of ", max_activations, " intermediate values");
  if (graph_.nodes.size() >= max_nodes)
    source_.error(at_, "the network has more than the limit of ", max_layers, " layers");
  for (const NodeId input : inputs) {
    const std::string& name = graph_.layers[node(input).layer].name;
    if (node(input).layer != layer_ && std::ranges::find(layer.inputs, name) == layer.inputs.end())
      layer.inputs.push_back(name);
  }
  layer.output = graph_.nodes.size();
  graph_.nodes.push_back(std::move(added));
  return layer.output;
}

bool Builder::holds_tokens(NodeId x) const {
  const auto* input = std::get_if<op::Input>(&node(x).operation);
  return input != nullptr && input->tokens;
}

Index Builder::width_of(NodeId x) const {
  if (holds_tokens(x)) source_.error(at_, node(x).name, " holds token ids, which need an Embedding first");
  if (node(x).shape.back() == free_length)
    source_.error(at_, "this needs a fixed width, but its input has the shape ", to_string(node(x).shape));
  return node(x).shape.back();
}

void Builder::check_sequence(NodeId x) const {
  if (node(x).shape.size() == 2) return;
  source_.error(at_, graph_.layers[layer_].type,
                " needs a sequence of shape (length, width), but its input has the shape ", to_string(node(x).shape),
                x == 0 && node(x).shape.size() == 1 ? "; token ids need an Embedding first" : "");
}

void Builder::check_length(NodeId x, const op::Positions& positions) const {
  if (node(x).shape[0] > positions.max_length)
    source_.error(at_, "the length ", node(x).shape[0], " is more than max_len, ", positions.max_length);
}

bool Builder::fix_length(NodeId input, Index length) {
  const auto reads_it = [&](const Node& other) { return std::ranges::count(other.inputs, input) > 0; };
  Index& own = graph_.nodes[input].shape[0];
  if (own == free_length && std::ranges::none_of(graph_.nodes, reads_it)) own = length;
  return own == length;
}

NodeId Builder::embedding(NodeId tokens, Index vocabulary, Index width, bool mask_zero) {
  const NodeId id =
      append(op::Embedding{vocabulary}, {tokens}, {node(tokens).shape[0], width}, {{"table", {vocabulary, width}}});
  if (mask_zero) graph_.nodes[id].padding = tokens;
  return id;
}

NodeId Builder::positions(NodeId x, const op::Positions& positions) {
  check_sequence(x);
  check_length(x, positions);
  const Weight table{"table", {positions.max_length, width_of(x)}};
  return append(positions, {x}, node(x).shape, positions.learned ? std::vector{table} : std::vector<Weight>());
}

NodeId Builder::attention(NodeId x, std::optional<NodeId> context, const op::Attention& attention) {
  const NodeId keys = context.value_or(x);
  check_sequence(x);
  check_sequence(keys);
  std::vector<Weight> weights;
  const auto project = [&](const std::string& name, Index inputs, Index outputs) {
    weights.push_back({name + "_weight", {inputs, outputs}});
    if (attention.use_bias) weights.push_back({name + "_bias", {outputs}});
  };
  project("query", width_of(x), attention.heads * attention.key_dim);
  project("key", width_of(keys), attention.kv_heads * attention.key_dim);
  project("value", width_of(keys), attention.kv_heads * attention.value_dim);
  project("output", attention.heads * attention.value_dim, width_of(x));
  return append(attention, context ? std::vector{x, keys} : std::vector{x}, node(x).shape, weights);
}

NodeId Builder::layer_norm(NodeId x, double epsilon) {
  return append(op::LayerNorm{epsilon}, {x}, node(x).shape, {{"scale", {width_of(x)}}, {"shift", {width_of(x)}}});
}

NodeId Builder::dense(NodeId x, Index units, bool use_bias, op::Activation function) {
  std::vector<Weight> weights{{"weight", {width_of(x), units}}};
  if (use_bias) weights.push_back({"bias", {units}});
  const NodeId product = append(op::Dense{use_bias}, {x}, with_width(node(x).shape, units), weights);
  return function == op::Activation::linear ? product : activation(product, function);
}

NodeId Builder::activation(NodeId x, op::Activation function) {
  return append(function, {x}, with_width(node(x).shape, width_of(x)));
}

NodeId Builder::dropout(NodeId x, double rate) {
  return append(op::Dropout{rate}, {x}, with_width(node(x).shape, width_of(x)));
}

NodeId Builder::add(NodeId x, NodeId skipped) {
  if (with_width(node(x).shape, width_of(x)) != with_width(node(skipped).shape, width_of(skipped))) {
    source_.error(at_, "cannot add the shape ", to_string(node(x).shape), " to ", to_string(node(skipped).shape),
                  ", from ", graph_.layers[node(skipped).layer].name);
  }
  return append(op::Add{}, {x, skipped}, node(x).shape);
}

NodeId Builder::pool(NodeId x, op::Pooling pooling) {
  check_sequence(x);
  const NodeId id = append(pooling, {x}, {width_of(x)});
  graph_.nodes[id].padding.reset();
  return id;
}

NodeId Builder::flatten(NodeId x) {
  if (node(x).shape[0] == free_length)
    source_.error(at_, "Flatten needs a fixed length; pool a sequence of free length instead");
  if (node(x).padding) source_.warn(at_, "Flatten keeps the padding's positions, which mask_zero cannot hide after it");
  const NodeId id = append(op::Flatten{}, {x}, {element_count(with_width(node(x).shape, width_of(x)))});
  graph_.nodes[id].padding.reset();
  return id;
}

NodeId Builder::repeat(NodeId original, NodeId x) {
  const Node model = node(original);
  const auto* positions = std::get_if<op::Positions>(&model.operation);
  if (positions != nullptr) check_length(x, *positions);
  const NodeId id = append(model.operation, {x}, {node(x).shape[0], model.shape[1]});
  graph_.nodes[id].weights = model.weights;
  if (positions == nullptr && model.padding) graph_.nodes[id].padding = x;
  return id;
}

NodeId Builder::embed_like_main_input(NodeId tokens) {
  NodeId x = tokens;
  const NodeId existing = graph_.nodes.size();
  for (NodeId original = 0; original < existing; ++original) {
    const Node& candidate = node(original);
    if (candidate.is<op::Input>()) continue;
    if (x == tokens ? !candidate.is<op::Embedding>() : !candidate.is<op::Positions>()) break;
    x = repeat(original, x);
  }
  if (x == tokens)
    source_.error(at_, node(tokens).name,
                  " holds token ids, but the network begins with no Embedding for them to share");
  return x;
}

}  // namespace headwise::language
