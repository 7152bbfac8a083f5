// A file as it is written. Names are views of its Source.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "models/language/source.h"

namespace headwise::language {

struct Token {
  enum class Kind : std::uint8_t { name, variable, number, string, symbol, end };

  Kind kind;
  Location at;
  /// Without the $ of a variable or the quotes of a string.
  std::string_view text;
  double number = 0;
};

/// The tokens in a part of the source, ending with one of Kind::end.
[[nodiscard]] std::vector<Token> tokenize(const Source& source, Range part);

struct Value {
  enum class Kind : std::uint8_t { none, boolean, number, string, name, list, map, call, variable, operation };

  Kind kind = Kind::none;
  Location at = 0;
  /// A string's content, a name, the name of a call or variable, or an operator.
  std::string_view text = {};
  /// A boolean is 0 or 1.
  double number = 0;
  /// Elements, arguments or operands.
  std::vector<Value> parts = {};
  /// Its name as an argument or an entry. Empty if it is positional.
  std::string_view key = {};
  Location key_at = 0;

  [[nodiscard]] bool is_text() const { return kind == Kind::string || kind == Kind::name; }
};

/// A layer, a macro call, a residual block or plain braces.
struct Item {
  /// Braces have no name.
  Value call;
  std::vector<Item> body = {};
  std::vector<Value> repeats = {};

  [[nodiscard]] bool is_block() const { return call.text.empty(); }
};

struct Macro {
  std::string_view name;
  Location at = 0;
  /// Each has a key, and is its default, or a variable if it has none.
  std::vector<Value> parameters = {};
  std::vector<Item> body = {};
};

struct NetworkSyntax {
  std::string_view name;
  Location at = 0;
  std::optional<Location> layers_at = {};
  std::vector<Item> layers = {};
  /// The other sections, by key.
  std::vector<Value> sections = {};
};

struct FileSyntax {
  std::vector<Macro> macros;
  std::vector<NetworkSyntax> networks;
};

[[nodiscard]] bool is_residual(std::string_view name);

[[nodiscard]] FileSyntax parse_file(Source& source);

/// Reads a string such as "Adam(0.01)" as the value that it spells.
[[nodiscard]] Value parse_string(Source& source, const Value& string);

}  // namespace headwise::language
