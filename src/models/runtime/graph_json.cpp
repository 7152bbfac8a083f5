#include "models/runtime/graph_json.h"

#include <algorithm>
#include <array>
#include <span>

#include "engine/core/fail.h"
#include "headwise/attention.h"
#include "models/language/graph.h"
#include "models/language/limits.h"

namespace headwise::runtime {
namespace {

using namespace language;
using store::Json;
using Words = std::span<const std::string_view>;

// These names are part of the file format. Each list is in the order of its enumeration or variant.
constexpr auto operations =
    std::to_array<std::string_view>({"input", "embedding", "positions", "attention", "layer_norm", "dense",
                                     "activation", "dropout", "add", "pooling", "flatten"});
constexpr auto activations =
    std::to_array<std::string_view>({"linear", "relu", "gelu", "tanh", "sigmoid", "swish", "softmax"});
constexpr auto poolings = std::to_array<std::string_view>({"average", "max"});

std::size_t index_in(Words words, const Json& word) {
  const auto found = std::ranges::find(words, word.text());
  if (found == words.end()) fail("it has an unknown name, ", word.dump().substr(0, 40));
  return found - words.begin();
}

/// Writes fields to an object, or reads and checks them, so that each is listed once.
class Fields {
 public:
  explicit Fields(Json::Object& written) : written_(&written) {}
  explicit Fields(const Json& read) : read_(&read) {}

  void flag(const char* key, bool& value) {
    if (!wrote(key, value)) value = (*read_)[key].flag();
  }
  void size(const char* key, Index& value, Index high = max_size) {
    if (!wrote(key, value)) value = (*read_)[key].integer(1, high);
  }
  void size(const char* key, std::optional<Index>& value) {
    if (!wrote(key, value) && !(*read_)[key].is_null()) size(key, value.emplace());
  }
  void number(const char* key, double& value, double low, double high) {
    if (!wrote(key, value)) value = (*read_)[key].number(low, high);
  }
  void number(const char* key, std::optional<double>& value, double low, double high) {
    if (!wrote(key, value) && !(*read_)[key].is_null()) number(key, value.emplace(), low, high);
  }
  template <class Enum>
  void choice(const char* key, Enum& value, Words words) {
    if (!wrote(key, words[static_cast<std::size_t>(value)])) value = static_cast<Enum>(index_in(words, (*read_)[key]));
  }

 private:
  bool wrote(const char* key, const Json& value) {
    if (written_ != nullptr) (*written_)[key] = value;
    return written_ != nullptr;
  }

  Json::Object* written_ = nullptr;
  const Json* read_ = nullptr;
};

void list(Fields& fields, op::Input& input) { fields.flag("tokens", input.tokens); }
void list(Fields& fields, op::Embedding& embedding) { fields.size("vocabulary", embedding.vocabulary); }
void list(Fields& fields, op::LayerNorm& norm) { fields.number("epsilon", norm.epsilon, 1e-30, 1); }
void list(Fields& fields, op::Dense& dense) { fields.flag("use_bias", dense.use_bias); }
void list(Fields& fields, Activation& function) { fields.choice("function", function, activations); }
void list(Fields& fields, op::Dropout& dropout) { fields.number("rate", dropout.rate, 0, 1); }
void list(Fields& fields, op::Pooling& pooling) { fields.choice("kind", pooling, poolings); }
void list(Fields& /*fields*/, op::Add& /*add*/) {}
void list(Fields& /*fields*/, op::Flatten& /*flatten*/) {}

void list(Fields& fields, op::Positions& positions) {
  fields.size("max_length", positions.max_length);
  fields.flag("learned", positions.learned);
}

void list(Fields& fields, op::Attention& attention) {
  fields.size("heads", attention.heads);
  fields.size("kv_heads", attention.kv_heads);
  fields.size("key_dim", attention.key_dim, max_head_size);
  fields.size("value_dim", attention.value_dim, max_head_size);
  fields.number("dropout", attention.dropout, 0, 1);
  fields.flag("use_bias", attention.use_bias);
  fields.flag("causal", attention.causal);
  fields.flag("rope", attention.rope);
  fields.size("window", attention.window);
}

void list(Fields& fields, Training& training) {
  fields.choice("loss", training.loss, loss_names);
  fields.size("epochs", training.epochs);
  fields.size("batch_size", training.batch_size);
  fields.number("validation_split", training.validation_split, 0, 1);
  fields.number("gradient_clip", training.gradient_clip, 0, 1e30);
  fields.size("early_stopping", training.early_stopping);
  Optimizer& optimizer = training.optimizer;
  fields.choice("optimizer", optimizer.kind, optimizer_names);
  fields.number("learning_rate", optimizer.learning_rate, 0, 1e3);
  fields.number("beta_1", optimizer.beta_1, 0, 1);
  fields.number("beta_2", optimizer.beta_2, 0, 1);
  fields.number("epsilon", optimizer.epsilon, 0, 1);
  fields.number("weight_decay", optimizer.weight_decay, 0, 1);
  fields.number("momentum", optimizer.momentum, 0, 1);
}

void list(Fields& fields, Optimizer::Decay& decay) {
  fields.size("steps", decay.steps, Index{1} << 40);
  fields.number("rate", decay.rate, 0, 1);
  fields.flag("staircase", decay.staircase);
}

template <class Value>
Json::Object written(Value value) {
  Json::Object object;
  Fields fields(object);
  list(fields, value);
  return object;
}

template <class Value>
Value read_fields(const Json& json) {
  Value value{};
  Fields fields(json);
  list(fields, value);
  return value;
}

/// Reads the alternative of Operation whose index is `kind`.
template <std::size_t Kind = 0>
Operation read_operation(std::size_t kind, const Json& json) {
  if constexpr (Kind + 1 < std::variant_size_v<Operation>) {
    if (kind != Kind) return read_operation<Kind + 1>(kind, json);
  }
  return read_fields<std::variant_alternative_t<Kind, Operation>>(json);
}

Json::Object node_json(const Graph& graph, const Node& node) {
  Json::Object object = std::visit([](const auto& operation) { return written(operation); }, node.operation);
  Json::List weights;
  for (const std::size_t weight : node.weights) weights.emplace_back(graph.weights[weight].name);
  object.insert({{"name", node.name},
                 {"op", operations.at(node.operation.index())},
                 {"inputs", node.inputs},
                 {"shape", to_json(node.shape)},
                 {"weights", weights},
                 {"padding", node.padding},
                 {"layer", graph.layers[node.layer].name},
                 {"layer_type", graph.layers[node.layer].type}});
  return object;
}

/// Format 1 does not store them. Its blocks begin with their self-attention, or with a norm before that.
void mark_blocks(Graph& outline) {
  std::optional<Index> block;
  bool norm_first = false;
  for (NodeId id = 0; id < outline.nodes.size(); ++id) {
    Node& node = outline.nodes[id];
    if (!outline.layers[node.layer].type.starts_with("Transformer")) continue;
    const Node* before = id > 0 && outline.nodes[id - 1].layer == node.layer ? &outline.nodes[id - 1] : nullptr;
    if (before == nullptr || !before->block) {
      block.reset();
      norm_first = node.is<op::LayerNorm>();
    }
    const Node& opener = outline.nodes[std::min(id + (norm_first ? 1 : 0), outline.nodes.size() - 1)];
    const bool is_self_attention = opener.is<op::Attention>() && opener.inputs.size() == 1;
    if (is_self_attention && opener.layer == node.layer) block = block ? *block + 1 : 0;
    node.block = block;
  }
}

}  // namespace

Json to_json(const Shape& shape) {
  Json::List sizes;
  for (const Index size : shape) sizes.push_back(size == free_length ? Json() : Json(size));
  return sizes;
}

Json to_json(const Graph& graph, bool with_blocks) {
  Json::List nodes;
  for (const Node& node : graph.nodes) {
    Json::Object object = node_json(graph, node);
    if (with_blocks) object["block"] = node.block;
    nodes.emplace_back(std::move(object));
  }
  Json::Object training = written(graph.training);
  const auto& decay = graph.training.optimizer.decay;
  training["decay"] = decay ? Json(written(*decay)) : Json();
  // Format 3 added these. A graph that does not use them stays one of an earlier format.
  if (graph.training.restore_best_weights) training["restore_best_weights"] = true;
  if (const auto& weights = graph.training.class_weight; !weights.empty())
    training["class_weight"] = Json::Object(weights.begin(), weights.end());
  return Json::Object{
      {"name", graph.name}, {"batch_first", graph.batch_first}, {"nodes", nodes}, {"training", training}};
}

Graph graph_from_json(const Json& json) {
  Graph outline;
  outline.name = json["name"].text();
  outline.batch_first = json["batch_first"].flag();
  outline.training = read_fields<Training>(json["training"]);
  if (const Json& decay = json["training"]["decay"]; !decay.is_null())
    outline.training.optimizer.decay = read_fields<Optimizer::Decay>(decay);
  outline.training.restore_best_weights = json["training"].object().contains("restore_best_weights");
  if (json["training"].object().contains("class_weight")) {
    for (const auto& [name, weight] : json["training"]["class_weight"].object())
      outline.training.class_weight[name] = weight.number(0, max_class_weight);
  }
  std::map<std::string, std::size_t> weights;
  std::map<std::pair<std::string, std::string>, std::size_t> layers;
  for (const Json& item : json["nodes"].list()) {
    Node node{item["name"].text(), read_operation(index_in(operations, item["op"]), item), {}, {}};
    for (const Json& input : item["inputs"].list()) node.inputs.push_back(input.integer(0, max_size));
    for (const Json& size : item["shape"].list())
      node.shape.push_back(size.is_null() ? free_length : size.integer(1, max_activations));
    for (const std::string& name : item["weights"].texts())
      node.weights.push_back(weights.try_emplace(name, weights.size()).first->second);
    if (!item["padding"].is_null()) node.padding = item["padding"].integer(0, max_size);
    const auto [layer, is_new] = layers.try_emplace({item["layer"].text(), item["layer_type"].text()}, layers.size());
    if (is_new) outline.layers.push_back({layer->first.first, layer->first.second, {}});
    node.layer = layer->second;
    outline.nodes.push_back(std::move(node));
  }
  mark_blocks(outline);
  Graph graph = rebuilt(outline);
  if (to_json(graph).dump() != json.dump()) fail("its graph's names or shapes do not follow from its operations");
  return graph;
}

}  // namespace headwise::runtime
