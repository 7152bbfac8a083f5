#include "models/store/json.h"

#include <array>
#include <charconv>
#include <cmath>

#include "engine/core/fail.h"
#include "models/store/utf8.h"

namespace headwise::store {
namespace {

constexpr int max_depth = 32;
constexpr std::string_view escapes = "\"\\/bfnrt";
constexpr std::string_view escaped = "\"\\/\b\f\n\r\t";

class Reader {
 public:
  explicit Reader(std::string_view text) : text_(text), size_(text.size()) {}

  Json whole() {
    Json result = value(0);
    skip_space();
    if (!text_.empty()) refuse();
    return result;
  }

 private:
  [[noreturn]] void refuse() const { fail("its JSON is malformed at byte ", size_ - text_.size()); }

  void skip_space() { text_.remove_prefix(std::min(text_.find_first_not_of(" \t\r\n"), text_.size())); }

  bool accept(std::string_view word) {
    skip_space();
    const bool found = text_.starts_with(word);
    if (found) text_.remove_prefix(word.size());
    return found;
  }

  void expect(std::string_view word) {
    if (!accept(word)) refuse();
  }

  template <class ReadItem>
  void items(std::string_view closing, const ReadItem& read_item) {
    if (accept(closing)) return;
    do read_item();
    while (accept(","));
    expect(closing);
  }

  Json value(int depth) {
    if (depth > max_depth) fail("its JSON is nested more than ", max_depth, " deep");
    if (accept("null")) return {};
    if (accept("true")) return true;
    if (accept("false")) return false;
    if (text_.starts_with('"')) return string();
    if (accept("[")) {
      Json::List list;
      items("]", [&] { list.push_back(value(depth + 1)); });
      return list;
    }
    if (!accept("{")) return number();
    Json::Object object;
    items("}", [&] {
      std::string key = string();
      expect(":");
      if (!object.emplace(std::move(key), value(depth + 1)).second) refuse();
    });
    return object;
  }

  Json number() {
    const std::string_view digits = text_.substr(0, text_.find_first_not_of("+-.0123456789eE"));
    Index integer = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), integer);
    const bool is_integer = error == std::errc() && end == digits.data() + digits.size();
    double real = 0;
    if (!is_integer) {
      std::istringstream stream{std::string(digits)};
      stream.imbue(std::locale::classic());
      if (!(stream >> real) || !stream.eof()) refuse();
    }
    text_.remove_prefix(digits.size());
    return is_integer ? Json(integer) : Json(real);
  }

  char32_t code_unit() {
    unsigned unit = 0;
    if (!text_.starts_with("\\u") || text_.size() < 6) refuse();
    if (std::from_chars(text_.data() + 2, text_.data() + 6, unit, 16).ptr != text_.data() + 6) refuse();
    text_.remove_prefix(6);
    return unit;
  }

  /// Takes one escape, or the two that make a UTF-16 surrogate pair.
  char32_t escape() {
    if (const std::size_t index = text_.size() > 1 ? escapes.find(text_[1]) : std::string_view::npos;
        index < escapes.size()) {
      text_.remove_prefix(2);
      return static_cast<unsigned char>(escaped[index]);
    }
    const char32_t high = code_unit();
    if (high >> 11U != 0x1b) return high;
    const char32_t low = code_unit();
    if (high >> 10U != 0x36 || low >> 10U != 0x37) refuse();
    return 0x10000 + ((high & 0x3ffU) << 10U | (low & 0x3ffU));
  }

  std::string string() {
    expect("\"");
    std::string result;
    while (!text_.empty() && text_[0] != '"')
      append_character(result, text_[0] == '\\' ? escape() : take_character(text_));
    expect("\"");
    return result;
  }

  std::string_view text_;
  std::size_t size_;
};

void write_string(std::string_view value, std::string& text) {
  constexpr std::string_view hexadecimal = "0123456789abcdef";
  text += '"';
  for (const char byte : as_utf8(value)) {
    if (const std::size_t index = escaped.find(byte); index < escaped.size() && byte != '/') {
      text.append({'\\', escapes[index]});
    } else if (static_cast<unsigned char>(byte) < ' ') {
      text.append({'\\', 'u', '0', '0', hexadecimal[byte / 16], hexadecimal[byte % 16]});
    } else {
      text += byte;
    }
  }
  text += '"';
}

}  // namespace

Json::Json(const Json&) = default;
Json::Json(Json&&) noexcept = default;
Json& Json::operator=(const Json&) = default;
Json& Json::operator=(Json&&) noexcept = default;
Json::~Json() = default;

Json Json::parse(std::string_view text) { return Reader(text).whole(); }

std::string Json::dump() const {
  std::string text;
  write(text);
  return text;
}

void Json::write(std::string& text) const {
  if (const auto* flag = std::get_if<bool>(&value_)) {
    text += *flag ? "true" : "false";
  } else if (const auto* integer = std::get_if<Index>(&value_)) {
    text += std::to_string(*integer);
  } else if (const auto* real = std::get_if<double>(&value_); real != nullptr && std::isfinite(*real)) {
    std::array<char, 32> digits{};
    text.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), *real).ptr);
  } else if (const auto* string = std::get_if<std::string>(&value_)) {
    write_string(*string, text);
  } else if (const auto* items = std::get_if<List>(&value_)) {
    text += '[';
    for (const Json& item : *items) item.write(&item == items->data() ? text : text += ',');
    text += ']';
  } else if (const auto* members = std::get_if<Object>(&value_)) {
    text += '{';
    for (const auto& [key, item] : *members) {
      write_string(key, &item == &members->begin()->second ? text : text += ',');
      item.write(text += ':');
    }
    text += '}';
  } else {
    text += "null";
  }
}

template <class Kind>
const Kind& Json::as(std::string_view expected) const {
  const Kind* value = std::get_if<Kind>(&value_);
  if (value == nullptr) fail("it has ", dump().substr(0, 40), " in place of ", expected);
  return *value;
}

bool Json::flag() const { return as<bool>("true or false"); }

Index Json::integer(Index low, Index high) const {
  const Index value = as<Index>("an integer");
  if (value < low || value > high) fail("it has ", value, " in place of an integer from ", low, " to ", high);
  return value;
}

double Json::number(double low, double high) const {
  const auto* integer = std::get_if<Index>(&value_);
  const double value = integer != nullptr ? static_cast<double>(*integer) : as<double>("a number");
  if (value < low || value > high) fail("it has ", value, " in place of a number from ", low, " to ", high);
  return value;
}

const std::string& Json::text() const { return as<std::string>("a string"); }

std::vector<std::string> Json::texts() const {
  std::vector<std::string> result;
  for (const Json& item : list()) result.push_back(item.text());
  return result;
}

const Json::List& Json::list() const { return as<List>("a list"); }

const Json::Object& Json::object() const { return as<Object>("an object"); }

const Json& Json::operator[](std::string_view key) const {
  const auto found = object().find(key);
  if (found == object().end()) fail("it has no ", key);
  return found->second;
}

}  // namespace headwise::store
