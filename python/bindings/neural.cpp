#include <nanobind/stl/string_view.h>

#include "model.h"
#include "models/language/limits.h"
#include "models/language/network.h"
#include "models/runtime/graph_json.h"
#include "models/store/safetensors.h"

namespace headwise::python {
namespace {

using language::Graph;
using language::Shape;
using runtime::to_json;
using store::Json;

Json::List layers_of(const Graph& graph) {
  Json::List rows;
  for (const language::Layer& layer : graph.layers) {
    if (layer.type == "Input") continue;
    rows.emplace_back(Json::Object{{"name", layer.name},
                                   {"type", layer.type},
                                   {"inputs", layer.inputs},
                                   {"output_shape", to_json(graph.nodes[layer.output].shape)},
                                   {"parameters", layer.parameters}});
  }
  return rows;
}

/// `ids` is the number of distinct integers, for an array of tokens or classes.
Json array_row(const std::string& name, const Shape& shape, std::optional<Index> ids) {
  return Json::Object{{"name", name}, {"shape", to_json(shape)}, {"ids", ids}};
}

Json::List arrays_of(const Graph& graph) {
  std::vector<std::optional<Index>> vocabularies(graph.nodes.size());
  for (const language::Node& node : graph.nodes) {
    if (const auto* embedding = std::get_if<language::op::Embedding>(&node.operation))
      vocabularies[node.inputs[0]] = embedding->vocabulary;
  }
  Json::List rows;
  for (language::NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph.nodes[id].inputs.empty())
      rows.push_back(array_row(graph.nodes[id].name, graph.nodes[id].shape, vocabularies[id]));
  }
  const Shape& output = graph.nodes[graph.output].shape;
  const bool sparse = graph.training.loss == language::Loss::sparse_categorical_crossentropy;
  rows.push_back(sparse ? array_row("y", {output.begin(), output.end() - 1}, output.back())
                        : array_row("y", output, std::nullopt));
  return rows;
}

}  // namespace

Json::Object summarize(const Graph& graph) {
  return {{"network", graph.name},
          {"parameters", graph.parameter_count()},
          {"layers", layers_of(graph)},
          {"data", arrays_of(graph)},
          {"batch_first", graph.batch_first},
          {"loss", runtime::loss_names.at(static_cast<std::size_t>(graph.training.loss))},
          {"optimizer", runtime::optimizer_names.at(static_cast<std::size_t>(graph.training.optimizer.kind))},
          {"learning_rate", graph.training.optimizer.learning_rate}};
}

void bind_neural(nb::module_& module) {
  module.def("summarize_network", [](const nb::bytes& file_name, const nb::bytes& text, std::string_view name) {
    const auto [graph, remarks] =
        language::read_network({file_name.c_str(), file_name.size()}, {text.c_str(), text.size()}, name);
    Json::Object summary = summarize(graph);
    summary["messages"] = remarks;
    return Json(std::move(summary));
  });
  module.def("looks_like_safetensors",
             [](const nb::bytes& start) { return store::looks_like_safetensors({start.c_str(), start.size()}); });
  module.attr("MAX_NETWORK_BYTES") = language::max_file_bytes;
}

}  // namespace headwise::python
