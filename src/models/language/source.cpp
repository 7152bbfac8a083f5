#include "models/language/source.h"

#include <algorithm>

#include "models/language/limits.h"

namespace headwise::language {
namespace {

constexpr std::size_t max_remarks = 200;
constexpr Index excerpt_reach = 100;

bool continues_a_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80U; }

Index characters_in(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, continues_a_character);
}

/// Control characters in a file must not reach the terminal.
std::string printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(result, [](unsigned char byte) { return byte < ' ' || byte == 0x7f; }, ' ');
  return result;
}

}  // namespace

Source::Source(std::string name, std::string_view text) : name_(std::move(name)) {
  if (std::ssize(text) > max_file_bytes)
    fail(name_, ": error: the file is larger than the limit of ", max_file_bytes, " bytes");
  if (text.find('\0') != std::string_view::npos)
    fail(name_, ": error: the file is binary or UTF-16; expected text saved as UTF-8");
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at).starts_with("\r\n")) continue;
    text_ += text[at] == '\r' ? '\n' : text[at];
    if (text_.back() == '\n') line_starts_.push_back(std::ssize(text_));
  }
}

Index Source::line_of(Location at) const { return std::ranges::upper_bound(line_starts_, at) - line_starts_.begin(); }

std::string Source::render(Location at, std::string_view severity, std::string_view message) const {
  const Index line = line_of(at);
  const Location start = line_starts_[line - 1];
  const Location end = line < std::ssize(line_starts_) ? line_starts_[line] - 1 : std::ssize(text_);
  const Range shown = intersect({start, end}, {at - excerpt_reach, at + excerpt_reach});
  return concatenate(name_, ':', line, ':', characters_in(text().substr(start, at - start)) + 1, ": ", severity, ": ",
                     printable(message), "\n  ", printable(text().substr(shown.begin, shown.size())), "\n  ",
                     std::string(characters_in(text().substr(shown.begin, at - shown.begin)), ' '), '^');
}

void Source::remark(Location at, std::string_view severity, const std::string& message) {
  if (remarks_.size() > max_remarks || !remarked_.emplace(at, message).second) return;
  remarks_.push_back(render(at, severity, remarks_.size() < max_remarks ? message : "further messages are left out"));
}

}  // namespace headwise::language
