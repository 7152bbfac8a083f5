// A graph as JSON: what a model's file holds, and what the exporters read.
#pragma once

#include <array>
#include <string_view>

#include "models/language/graph.h"
#include "models/store/json.h"

namespace headwise::runtime {

// These names are part of the file format. Each list is in the order of its enumeration.
inline constexpr auto loss_names = std::to_array<std::string_view>(
    {"sparse_categorical_crossentropy", "categorical_crossentropy", "binary_crossentropy", "mean_squared_error"});
inline constexpr auto optimizer_names = std::to_array<std::string_view>({"Adam", "AdamW", "SGD"});

/// A free length is null.
[[nodiscard]] store::Json to_json(const language::Shape& shape);

/// `with_blocks` is for the exporters: each node then also names its `block`, which a file does not.
[[nodiscard]] store::Json to_json(const language::Graph& graph, bool with_blocks = false);

/// Throws InvalidArgument unless the graph is one that the language could have made.
[[nodiscard]] language::Graph graph_from_json(const store::Json& json);

}  // namespace headwise::runtime
