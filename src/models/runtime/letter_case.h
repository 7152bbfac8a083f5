#pragma once

#include <array>
#include <cstdint>

namespace headwise::runtime {

/// Saved models depend on these, so none may change.
enum class Folding : std::uint8_t {
  none,
  /// Of model format 1: the basic Latin, Greek and Cyrillic letters.
  basic,
  /// Unicode 15's full case folding.
  unicode,
};

/// One to three characters, and then zeros.
[[nodiscard]] std::array<char32_t, 3> folded(char32_t character, Folding folding);

}  // namespace headwise::runtime
