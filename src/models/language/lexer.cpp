#include "models/language/syntax.h"

#include <locale>
#include <sstream>

#include "models/language/limits.h"
#include "models/store/utf8.h"

namespace headwise::language {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_a_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool continues_a_name(char c) { return starts_a_name(c) || is_digit(c); }

class Lexer {
 public:
  Lexer(const Source& source, Range part)
      : source_(source), text_(source.text().substr(0, part.end)), at_(part.begin) {}

  Token next() {
    skip_space_and_comments();
    const Location start = at_;
    const Token token = read(start);
    if (at_ - start > max_token_bytes)
      source_.error(start, "this is longer than the limit of ", max_token_bytes, " bytes");
    return token;
  }

 private:
  [[nodiscard]] std::string_view rest() const { return text_.substr(at_); }
  [[nodiscard]] char peek(Index ahead = 0) const { return at_ + ahead < std::ssize(text_) ? text_[at_ + ahead] : '\0'; }

  template <class Predicate>
  std::string_view take_while(const Predicate& wanted) {
    const Location start = at_;
    while (peek() != '\0' && wanted(peek())) ++at_;
    return text_.substr(start, at_ - start);
  }

  void skip_space_and_comments() {
    constexpr std::string_view no_break_space = "\xc2\xa0";  // Text pasted from a web page has these.
    while (true) {
      take_while([](char c) { return c == ' ' || (c >= '\t' && c <= '\r'); });
      if (rest().starts_with(no_break_space)) {
        at_ += std::ssize(no_break_space);
      } else if (peek() == '#' || rest().starts_with("//")) {
        take_while([](char c) { return c != '\n'; });
      } else if (rest().starts_with("/*")) {
        const std::size_t end = rest().find("*/", 2);
        if (end == std::string_view::npos) source_.error(at_, "this comment has no closing */");
        at_ += static_cast<Index>(end) + 2;
      } else {
        return;
      }
    }
  }

  Token read(Location start) {
    const char first = peek();
    if (first == '\0') return {Token::Kind::end, start, {}};
    if (starts_a_name(first)) return {Token::Kind::name, start, take_while(continues_a_name)};
    if (is_digit(first) || (first == '.' && is_digit(peek(1)))) return read_number(start);
    ++at_;
    if (first == '$' && starts_a_name(peek())) return {Token::Kind::variable, start, take_while(continues_a_name)};
    if (first == '"' || first == '\'') {
      const std::string_view content = take_while([&](char c) { return c != first && c != '\n'; });
      if (peek() != first) source_.error(start, "this string has no closing quote");
      if (!is_utf8(content)) source_.error(start, "this string is not UTF-8; save the file as UTF-8");
      ++at_;
      return {Token::Kind::string, start, content};
    }
    if (std::string_view("(){}[],:=;*/+-@").find(first) != std::string_view::npos)
      return {Token::Kind::symbol, start, text_.substr(start, 1)};
    for (const std::string_view curly : {"“", "”", "‘", "’"}) {
      if (text_.substr(start).starts_with(curly))
        source_.error(start, "this is a curly quote; expected a straight one");
    }
    if (!is_utf8(text_.substr(start)))
      source_.error(start, "this character has no meaning here, and the file is not UTF-8; save it as UTF-8");
    source_.error(start, "this character has no meaning here; only a string in quotes may hold it");
  }

  Token read_number(Location start) {
    take_while([](char c) { return is_digit(c) || c == '.' || c == '_'; });
    if ((peek() == 'e' || peek() == 'E') && (peek(1) == '-' || peek(1) == '+')) at_ += 2;
    take_while(continues_a_name);
    Token token{Token::Kind::number, start, text_.substr(start, at_ - start)};
    std::string digits(token.text);
    std::erase(digits, '_');
    std::istringstream stream(digits);
    stream.imbue(std::locale::classic());
    if (!(stream >> token.number) || !stream.eof())
      source_.error(start, "this is not a number, or is too large for one");
    return token;
  }

  const Source& source_;
  std::string_view text_;
  Location at_;
};

}  // namespace

std::vector<Token> tokenize(const Source& source, Range part) {
  Lexer lexer(source, part);
  std::vector<Token> tokens{lexer.next()};
  while (tokens.back().kind != Token::Kind::end) tokens.push_back(lexer.next());
  return tokens;
}

}  // namespace headwise::language
