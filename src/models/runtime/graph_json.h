// A graph as JSON: what a model's file holds, and what the exporters read.
#pragma once

#include "models/language/graph.h"
#include "models/store/json.h"

namespace headwise::runtime {

/// `with_blocks` is for the exporters: each node then also names its `block`, which a file does not.
[[nodiscard]] store::Json to_json(const language::Graph& graph, bool with_blocks = false);

/// Throws InvalidArgument unless the graph is one that the language could have made.
[[nodiscard]] language::Graph graph_from_json(const store::Json& json);

}  // namespace headwise::runtime
