#include "models/language/names.h"

#include <algorithm>
#include <numeric>

namespace headwise::language {
namespace {

/// Insertions, deletions, substitutions and swaps of neighbours.
std::size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> above = row;
  std::vector<std::size_t> two_above = row;
  for (std::size_t i = 1; i <= from.size(); ++i) {
    std::swap(two_above, above);
    std::swap(above, row);
    row[0] = i;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1])
        row[j] = std::min(row[j], two_above[j - 2] + 1);
    }
  }
  return row.back();
}

}  // namespace

std::string folded(std::string_view name) {
  std::string result;
  for (const char letter : name) {
    if (letter != '_') result += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return result;
}

bool same_name(std::string_view first, std::string_view second) { return folded(first) == folded(second); }

bool is_among(std::string_view name, const Names& names) {
  return std::ranges::find(names, folded(name), folded) != names.end();
}

std::string suggestion(std::string_view name, const Names& candidates) {
  constexpr std::size_t longest_worth_comparing = 64;
  const std::string typed = folded(name);
  if (typed.size() > longest_worth_comparing) return {};
  std::size_t best = typed.size() > 5 ? 3 : 2;
  std::string result;
  for (const std::string_view candidate : candidates) {
    const std::string known = folded(candidate);
    if (known.size() >= typed.size() + best || typed.size() >= known.size() + best) continue;
    const std::size_t distance = edit_distance(typed, known);
    if (distance >= best) continue;
    best = distance;
    result = "; did you mean " + std::string(candidate) + "?";
  }
  return result;
}

}  // namespace headwise::language
