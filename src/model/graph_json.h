// A graph as JSON: what a model's file holds, and what the exporters read.
#pragma once

#include "neural/graph.h"
#include "store/json.h"

namespace headwise::model {

[[nodiscard]] store::Json to_json(const neural::Graph& graph);

/// Throws InvalidArgument unless the graph is one that the language could have made.
[[nodiscard]] neural::Graph graph_from_json(const store::Json& json);

}  // namespace headwise::model
