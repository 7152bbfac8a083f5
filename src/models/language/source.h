// A file's text, and messages that point into it.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/core/fail.h"
#include "engine/core/integer.h"

namespace headwise::language {

/// A byte offset into the text.
using Location = Index;

class Source {
 public:
  /// Throws if the text is too large, or has a zero byte. Only its comments may hold bytes that are not UTF-8.
  Source(std::string name, std::string_view text);

  [[nodiscard]] std::string_view text() const { return text_; }
  [[nodiscard]] Index line_of(Location at) const;

  /// Throws InvalidArgument with the file, line, column, source line and a caret.
  template <class... Parts>
  [[noreturn]] void error(Location at, const Parts&... parts) const {
    fail(render(at, "error", concatenate(parts...)));
  }

  /// For what is accepted but not honoured, or is probably a mistake.
  template <class... Parts>
  void warn(Location at, const Parts&... parts) {
    remark(at, "warning", concatenate(parts...));
  }

  /// For a choice made on the user's behalf.
  template <class... Parts>
  void note(Location at, const Parts&... parts) {
    remark(at, "note", concatenate(parts...));
  }

  /// The warnings and notes, each once however often a macro repeats it.
  [[nodiscard]] const std::vector<std::string>& remarks() const { return remarks_; }

 private:
  [[nodiscard]] std::string render(Location at, std::string_view severity, std::string_view message) const;
  void remark(Location at, std::string_view severity, const std::string& message);

  std::string name_, text_;
  std::vector<Location> line_starts_{0};
  std::vector<std::string> remarks_;
  std::set<std::pair<Location, std::string>> remarked_;
};

}  // namespace headwise::language
