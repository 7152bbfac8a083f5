#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace headwise {

/// Removes the first character from `text`, which is not empty. A byte that is not UTF-8 gives U+FFFD.
[[nodiscard]] char32_t take_character(std::string_view& text);

/// The same, but such a byte gives nothing.
[[nodiscard]] std::optional<char32_t> take_valid_character(std::string_view& text);

void append_character(std::string& text, char32_t character);

[[nodiscard]] bool is_utf8(std::string_view text);

/// With U+FFFD in the place of each byte that is not UTF-8.
[[nodiscard]] std::string as_utf8(std::string_view text);

}  // namespace headwise
