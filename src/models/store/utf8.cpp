#include "models/store/utf8.h"

#include <array>
#include <bit>

namespace headwise {
namespace {

/// The first character that takes each number of bytes.
constexpr std::array<char32_t, 6> min_character{0, 0, 0x80, 0x800, 0x10000, 0x110000};

}  // namespace

char32_t take_character(std::string_view& text) { return take_valid_character(text).value_or(U'\ufffd'); }

std::optional<char32_t> take_valid_character(std::string_view& text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    text.remove_prefix(1);
    return lead;
  }
  const auto size = static_cast<std::size_t>(std::countl_one(lead));
  bool valid = size >= 2 && size <= 4 && size <= text.size();
  char32_t character = lead & (0x7fU >> size);
  for (std::size_t index = 1; valid && index < size; ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    valid = byte >> 6U == 2;
    character = character << 6U | (byte & 0x3fU);
  }
  valid = valid && character >= min_character.at(size) && character < min_character.back() && character >> 11U != 0x1b;
  text.remove_prefix(valid ? size : 1);
  return valid ? std::optional(character) : std::nullopt;
}

void append_character(std::string& text, char32_t character) {
  unsigned size = 1;
  while (character >= min_character.at(size + 1)) ++size;
  text += static_cast<char>(size == 1 ? character : 0xf00U >> size | character >> (6 * (size - 1)));
  for (; size > 1; --size) text += static_cast<char>(0x80U | (character >> (6 * (size - 2)) & 0x3fU));
}

bool is_utf8(std::string_view text) { return as_utf8(text) == text; }

std::string as_utf8(std::string_view text) {
  std::string result;
  while (!text.empty()) append_character(result, take_character(text));
  return result;
}

}  // namespace headwise
