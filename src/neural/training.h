// The loss, optimizer, metrics and train sections.
#pragma once

#include "neural/arguments.h"
#include "neural/expand.h"
#include "neural/graph.h"

namespace headwise::neural {

/// `output` is the network's last node, which chooses the loss if none is named.
[[nodiscard]] Training read_training(Source& source, Expander& expander, const Arguments& sections, const Node& output);

[[nodiscard]] std::string_view to_string(Loss loss);
[[nodiscard]] std::string_view to_string(Optimizer::Kind kind);

}  // namespace headwise::neural
