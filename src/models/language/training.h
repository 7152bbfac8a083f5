// The loss, optimizer, metrics and train sections.
#pragma once

#include "models/language/arguments.h"
#include "models/language/expand.h"
#include "models/language/graph.h"

namespace headwise::language {

/// The graph's output chooses the loss if none is named.
[[nodiscard]] Training read_training(Source& source, Expander& expander, const Arguments& sections, const Graph& graph);

}  // namespace headwise::language
