// Comparing and suggesting names.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace headwise::language {

using Names = std::vector<std::string_view>;

/// In lower case and without underscores, so that numHeads and NUM_HEADS are num_heads.
[[nodiscard]] std::string folded(std::string_view name);

[[nodiscard]] bool same_name(std::string_view first, std::string_view second);

[[nodiscard]] bool is_among(std::string_view name, const Names& names);

/// "; did you mean X?" if `name` looks like a misspelling of a candidate, and otherwise nothing.
[[nodiscard]] std::string suggestion(std::string_view name, const Names& candidates);

/// "a, b, c"
[[nodiscard]] std::string listed(const Names& names);

}  // namespace headwise::language
