// Recursive descent. Line breaks and indentation mean nothing.
#include "models/language/limits.h"
#include "models/language/names.h"
#include "models/language/syntax.h"

namespace headwise::language {
namespace {

class Parser {
 public:
  Parser(Source& source, Range part) : source_(source), tokens_(tokenize(source, part)) {}

  FileSyntax file() {
    FileSyntax result;
    while (skip_separators(), peek().kind != Token::Kind::end) {
      const Token keyword = expect_name("network or define");
      if (same_name(keyword.text, "define")) {
        result.macros.push_back(macro());
      } else if (same_name(keyword.text, "network")) {
        result.networks.push_back(network());
      } else {
        source_.error(keyword.at, "expected network or define, not ", keyword.text,
                      suggestion(keyword.text, {"network", "define"}));
      }
    }
    return result;
  }

  Value whole_value() {
    Value result = sum();
    if (peek().kind != Token::Kind::end) unexpected("the end of the string");
    return result;
  }

 private:
  [[nodiscard]] const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }

  /// Whether the token `ahead` of the next is any one of the characters in `symbols`.
  [[nodiscard]] bool sees(std::string_view symbols, std::size_t ahead = 0) const {
    return peek(ahead).kind == Token::Kind::symbol && symbols.find(peek(ahead).text) != std::string_view::npos;
  }

  const Token& take() { return tokens_[std::min(next_++, tokens_.size() - 1)]; }

  bool accept(std::string_view symbols) {
    if (!sees(symbols)) return false;
    ++next_;
    return true;
  }

  void skip_separators() {
    while (sees(",;")) ++next_;
  }

  [[noreturn]] void unexpected(std::string_view expected) const {
    if (peek().kind == Token::Kind::end) source_.error(peek().at, "expected ", expected, ", but the text ends here");
    source_.error(peek().at, "expected ", expected, ", not '", peek().text, "'");
  }

  Token expect_name(std::string_view meaning) {
    if (peek().kind != Token::Kind::name) unexpected(meaning);
    return take();
  }

  void close(std::string_view symbol, Location opened) {
    if (!accept(symbol))
      unexpected(concatenate("'", symbol, "' to close the bracket on line ", source_.line_of(opened)));
  }

  template <class Parse>
  auto nested(const Parse& parse) {
    if (++depth_ > max_nesting) source_.error(peek().at, "this is nested deeper than the limit of ", max_nesting);
    auto result = parse();
    --depth_;
    return result;
  }

  /// A chain of operators is one node, whose operands carry their operator as their key, so that it adds no depth.
  template <class Operand>
  Value chain(std::string_view operators, const Operand& operand) {
    Value first = operand();
    if (!sees(operators)) return first;
    Value result{.kind = Value::Kind::operation, .at = first.at};
    result.parts.push_back(std::move(first));
    while (sees(operators)) {
      const Token symbol = take();
      result.parts.push_back(keyed(operand(), symbol));
    }
    return result;
  }

  static Value keyed(Value value, const Token& key) {
    value.key = key.text;
    value.key_at = key.at;
    return value;
  }

  Value sum() {
    return chain("+-", [this] { return chain("*/", [this] { return primary(); }); });
  }

  Value primary() {
    return nested([this]() -> Value {
      if (sees("([{")) return bracketed();
      if (sees("+-")) {
        const Token sign = take();
        return {.kind = Value::Kind::operation,
                .at = sign.at,
                .parts = {{.kind = Value::Kind::number, .at = sign.at}, keyed(primary(), sign)}};
      }
      if (peek().kind == Token::Kind::symbol || peek().kind == Token::Kind::end) unexpected("a value");
      const Token token = take();
      Value value{Value::Kind::name, token.at, token.text, token.number};
      if (token.kind == Token::Kind::number) value.kind = Value::Kind::number;
      if (token.kind == Token::Kind::string) value.kind = Value::Kind::string;
      if (token.kind == Token::Kind::variable) value.kind = Value::Kind::variable;
      if (token.kind != Token::Kind::name) return value;
      if (sees("(")) return {Value::Kind::call, token.at, token.text, 0, entries(")")};
      if (is_among(token.text, {"none", "null"})) value.kind = Value::Kind::none;
      if (is_among(token.text, {"true", "false"})) value.kind = Value::Kind::boolean;
      value.number = same_name(token.text, "true") ? 1 : 0;
      return value;
    });
  }

  /// A map, a list, or one value in parentheses. As in Python, (x,) is a list and (x) is not.
  Value bracketed() {
    const Location at = peek().at;
    if (sees("{")) return {Value::Kind::map, at, {}, 0, entries("}")};
    const bool round = sees("(");
    std::vector<Value> parts = entries(round ? ")" : "]");
    const bool only_groups = round && parts.size() == 1 && parts[0].key.empty() && tokens_[next_ - 2].text != ",";
    return only_groups ? std::move(parts[0]) : Value{Value::Kind::list, at, {}, 0, std::move(parts)};
  }

  /// Only a map has numbers as keys.
  [[nodiscard]] bool sees_key(std::string_view closing) const {
    return peek().kind != Token::Kind::symbol && (peek().kind != Token::Kind::number || closing == "}") &&
           sees(":=", 1);
  }

  /// Takes an opening bracket and what follows, up to `closing`. A comma may be left out before a named entry.
  std::vector<Value> entries(std::string_view closing) {
    const Location opened = take().at;
    std::vector<Value> result;
    while (!sees(closing) && peek().kind != Token::Kind::end) {
      if (sees_key(closing)) {
        const Token key = take();
        take();
        result.push_back(keyed(sum(), key));
      } else {
        result.push_back(sum());
      }
      if (!accept(",;") && !sees_key(closing)) break;
    }
    if (closing == "}" && sees(":=") && !result.empty() && result.back().key.empty())
      source_.error(result.back().at, R"(a key that is not a plain name or number needs quotes, as in {"B-PER": 5})");
    close(closing, opened);
    return result;
  }

  /// A list of layers has no closing bracket, and ends where the next section begins.
  [[nodiscard]] bool sees_section() const {
    if (peek().kind != Token::Kind::name) return false;
    return sees(":=", 1) || (sees("{", 1) && is_among(peek().text, {"train", "training", "execution", "execute"}));
  }

  std::vector<Item> items() {
    std::vector<Item> result;
    while (skip_separators(), !sees("}]") && !sees_section() && peek().kind != Token::Kind::end)
      result.push_back(item());
    return result;
  }

  std::vector<Item> block() {
    return nested([this] {
      if (!sees("{[")) unexpected("'{'");
      const Token opening = take();
      std::vector<Item> result = items();
      close(opening.text == "{" ? "}" : "]", opening.at);
      return result;
    });
  }

  Item item() {
    Item result{.call = {.kind = Value::Kind::call, .at = peek().at}};
    if (!sees("{[")) {
      result.call.text = expect_name("a layer").text;
      if (sees("(")) result.call.parts = entries(")");
    }
    if (result.is_block() || is_residual(result.call.text)) result.body = block();
    while (sees("*@")) {
      const Token symbol = take();
      const Value operand = primary();
      if (symbol.text == "*") result.repeats.push_back(operand);
      if (symbol.text == "@" && operand.text != "cpu")
        source_.warn(symbol.at, "the device is ignored: models run on the CPU");
    }
    if (sees("{") && !result.is_block() && source_.line_of(peek().at) == source_.line_of(tokens_[next_ - 1].at)) {
      source_.warn(peek().at, "this block runs after ", result.call.text, ", not inside it");
    }
    return result;
  }

  Macro macro() {
    const Token name = expect_name("the macro's name");
    Macro result{name.text, name.at};
    if (sees("(")) result.parameters = entries(")");
    for (Value& parameter : result.parameters) {
      if (!parameter.key.empty()) continue;
      if (parameter.kind != Value::Kind::name && parameter.kind != Value::Kind::variable)
        source_.error(parameter.at, "expected a parameter's name");
      parameter = {Value::Kind::variable, parameter.at, {}, 0, {}, parameter.text, parameter.at};
    }
    result.body = block();
    return result;
  }

  NetworkSyntax network() {
    const Token name = expect_name("the network's name");
    NetworkSyntax result{name.text, name.at};
    const Location opened = peek().at;
    if (!accept("{")) unexpected("'{'");
    while (skip_separators(), peek().kind == Token::Kind::name) {
      const Token key = take();
      if (!accept(":=") && !sees("{")) unexpected(concatenate("':' after ", key.text));
      if (!same_name(key.text, "layers")) {
        // Said now, since the layers that follow would not parse as a value.
        if (const std::string hint = suggestion(key.text, {"layers"}); !hint.empty())
          source_.error(key.at, "there is no section ", key.text, hint);
        result.sections.push_back(keyed(section_value(), key));
        continue;
      }
      if (result.layers_at) source_.error(key.at, "layers is given twice");
      result.layers_at = key.at;
      result.layers = items();
    }
    close("}", opened);
    return result;
  }

  /// Several values with commas between them are a list.
  Value section_value() {
    Value list{.kind = Value::Kind::list, .at = peek().at, .parts = {sum()}};
    while (accept(",") && !sees_section() && !sees("}")) list.parts.push_back(sum());
    return list.parts.size() == 1 ? std::move(list.parts[0]) : std::move(list);
  }

  Source& source_;
  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace

bool is_residual(std::string_view name) { return is_among(name, {"Residual", "ResidualConnection"}); }

FileSyntax parse_file(Source& source) { return Parser(source, {0, std::ssize(source.text())}).file(); }

Value parse_string(Source& source, const Value& string) {
  return Parser(source, {string.at + 1, string.at + 1 + std::ssize(string.text)}).whole_value();
}

}  // namespace headwise::language
