// Comparing and suggesting names.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::language {

using Names = std::vector<std::string_view>;

/// The name that `projection` finds in each item. They are views, so the items must outlive them.
template <class Items, class Projection>
[[nodiscard]] Names names_of(const Items& items, const Projection& projection) {
  Names names;
  for (const auto& item : items) names.emplace_back(std::invoke(projection, item));
  return names;
}

/// In lower case and without underscores, so that numHeads and NUM_HEADS are num_heads.
[[nodiscard]] std::string folded(std::string_view name);

[[nodiscard]] bool same_name(std::string_view first, std::string_view second);

[[nodiscard]] bool is_among(std::string_view name, const Names& names);

/// "; did you mean X?" if `name` looks like a misspelling of a candidate, and otherwise nothing.
[[nodiscard]] std::string suggestion(std::string_view name, const Names& candidates);

}  // namespace headwise::language
