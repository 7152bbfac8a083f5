#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "model.h"
#include "models/language/limits.h"
#include "models/language/network.h"
#include "models/runtime/graph_json.h"
#include "models/store/safetensors.h"

namespace headwise::python {
namespace {

using language::Graph;
using language::Shape;

std::vector<std::optional<Index>> with_nones(const Shape& shape) {
  std::vector<std::optional<Index>> sizes;
  for (const Index size : shape) sizes.push_back(size == language::free_length ? std::nullopt : std::optional(size));
  return sizes;
}

nb::list layers_of(const Graph& graph) {
  nb::list rows;
  for (const language::Layer& layer : graph.layers) {
    nb::dict row;
    row["name"] = decoded(layer.name);
    row["type"] = layer.type;
    nb::list inputs;
    for (const std::string& input : layer.inputs) inputs.append(decoded(input));
    row["inputs"] = inputs;
    row["output_shape"] = with_nones(graph.nodes[layer.output].shape);
    row["parameters"] = layer.parameters;
    if (layer.type != "Input") rows.append(row);
  }
  return rows;
}

/// `ids` is the number of distinct integers, for an array of tokens or classes.
nb::dict array_row(const std::string& name, const Shape& shape, std::optional<Index> ids) {
  nb::dict row;
  row["name"] = decoded(name);
  row["shape"] = with_nones(shape);
  row["ids"] = ids;
  return row;
}

nb::list arrays_of(const Graph& graph) {
  std::vector<std::optional<Index>> vocabularies(graph.nodes.size());
  for (const language::Node& node : graph.nodes) {
    if (const auto* embedding = std::get_if<language::op::Embedding>(&node.operation))
      vocabularies[node.inputs[0]] = embedding->vocabulary;
  }
  nb::list rows;
  for (language::NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph.nodes[id].inputs.empty())
      rows.append(array_row(graph.nodes[id].name, graph.nodes[id].shape, vocabularies[id]));
  }
  const Shape& output = graph.nodes[graph.output].shape;
  const bool sparse = graph.training.loss == language::Loss::sparse_categorical_crossentropy;
  rows.append(sparse ? array_row("y", {output.begin(), output.end() - 1}, output.back())
                     : array_row("y", output, std::nullopt));
  return rows;
}

}  // namespace

nb::dict summarize(const Graph& graph) {
  nb::dict summary;
  summary["network"] = graph.name;
  summary["parameters"] = graph.parameter_count();
  summary["layers"] = layers_of(graph);
  summary["data"] = arrays_of(graph);
  summary["batch_first"] = graph.batch_first;
  summary["loss"] = runtime::loss_names.at(static_cast<std::size_t>(graph.training.loss));
  summary["optimizer"] = runtime::optimizer_names.at(static_cast<std::size_t>(graph.training.optimizer.kind));
  summary["learning_rate"] = graph.training.optimizer.learning_rate;
  return summary;
}

void bind_neural(nb::module_& module) {
  module.def("summarize_network", [](const nb::bytes& file_name, const nb::bytes& text, std::string_view name) {
    const auto [graph, remarks] =
        language::read_network({file_name.c_str(), file_name.size()}, {text.c_str(), text.size()}, name);
    nb::dict summary = summarize(graph);
    nb::list messages;
    for (const std::string& remark : remarks) messages.append(decoded(remark));
    summary["messages"] = messages;
    return summary;
  });
  module.def("looks_like_safetensors",
             [](const nb::bytes& start) { return store::looks_like_safetensors({start.c_str(), start.size()}); });
  module.attr("MAX_NETWORK_BYTES") = language::max_file_bytes;
}

}  // namespace headwise::python
