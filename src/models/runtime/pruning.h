// Removes the heads that the loss is least sensitive to, as in Michel, Levy and Neubig (2019).
#pragma once

#include <map>

#include "models/runtime/inference.h"

namespace headwise::runtime {

/// For each attention node, some of its groups: a key and value head, with the query heads that share it.
using Groups = std::map<NodeId, std::vector<Index>>;

/// A copy in which the nodes of `kept` have only those groups.
[[nodiscard]] State with_groups(const State& state, const Groups& kept);

struct Pruned {
  State state;
  /// By their numbers in the original.
  Groups kept;
};

/// Keeps `keep` query heads, or as few more as whole groups allow. It ranks again after each tenth of them goes.
[[nodiscard]] Pruned prune(const State& state, const Samples& samples, Index keep, const Context& context,
                           const Progress& progress = {});

}  // namespace headwise::runtime
