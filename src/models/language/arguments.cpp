#include "models/language/arguments.h"

#include <cmath>

#include "models/language/foreign.h"

namespace headwise::language {
namespace {

/// A value as an error message quotes it.
std::string shown(const Value& value) {
  if (value.kind == Value::Kind::string) return concatenate('"', value.text, '"');
  if (!value.text.empty()) return std::string(value.text);
  return value.kind == Value::Kind::number ? concatenate(value.number) : "a list";
}

Value sole_element(const Value& value) {
  return value.kind == Value::Kind::list && value.parts.size() == 1 ? value.parts[0] : value;
}

/// As foreign.h lists values. Empty for what it never lists.
std::string plain_spelling(const Value& value) {
  if (value.kind == Value::Kind::number) return concatenate(value.number);
  if (value.kind == Value::Kind::none || (value.kind == Value::Kind::list && value.parts.empty())) return "None";
  return std::string(value.parts.empty() ? value.text : "");
}

/// None switches a thing off, or leaves it to follow from the rest. These have neither meaning.
bool needs_a_value(std::string_view parameter) {
  return is_among(parameter,
                  {"num_heads", "num_layers", "batch_first", "mode", "max_len", "encoding_type", "epsilon",
                   "layer_norm_eps", "loss", "optimizer", "learning_rate", "beta_1", "beta_2", "betas", "epochs"});
}

/// The index of the entry that has `name` among its spellings.
std::optional<std::size_t> index_of(std::string_view name, const std::vector<Parameter>& entries) {
  for (std::size_t index = 0; index < entries.size(); ++index) {
    if (is_among(name, entries[index])) return index;
  }
  return std::nullopt;
}

Names first_spellings(const std::vector<Parameter>& entries) {
  return names_of(entries, [](const Parameter& entry) { return entry.front(); });
}

}  // namespace

std::size_t choose(const Source& source, const Value& value, std::string_view meaning,
                   const std::vector<Parameter>& choices) {
  const bool has_a_name = value.is_text() || value.kind == Value::Kind::call;
  if (const auto index = index_of(value.text, choices); index && has_a_name) return *index;
  const Names names = first_spellings(choices);
  source.error(value.at, meaning, " is ", shown(value), "; expected one of ", listed(names),
               suggestion(value.text, names));
}

double as_number(const Source& source, const Value& value, std::string_view meaning, double low, double high) {
  if (value.kind != Value::Kind::number || value.number < low || value.number > high) {
    source.error(value.at, meaning, " is ", shown(value), "; expected a number from ", low, " to ", high);
  }
  return value.number;
}

Index as_size(const Source& source, const Value& value, std::string_view meaning, Index high) {
  const double number = value.number;
  if (value.kind != Value::Kind::number || number < 1 || number > static_cast<double>(high) ||
      number != std::floor(number)) {
    source.error(value.at, meaning, " is ", shown(value), "; expected a whole number from 1 to the limit of ", high);
  }
  return static_cast<Index>(number);
}

Arguments::Arguments(Source& source, const Value& call, std::string_view owner,
                     const std::vector<Parameter>& parameters)
    : source_(source), callee_(call.text.empty() ? call.key : call.text), at_(call.at) {
  bool after_named = false;
  for (std::size_t position = 0; position < call.parts.size(); ++position) {
    const Value& argument = call.parts[position];
    if (argument.key.empty() && after_named)
      source.error(argument.at, "this argument needs a name, since a named one comes before it");
    if (argument.key.empty() && position >= parameters.size())
      source.error(argument.at, callee_, " takes at most ", parameters.size(), " arguments");
    after_named = !argument.key.empty();
    const std::optional<std::size_t> index = after_named ? index_of(argument.key, parameters) : position;
    if (!index) {
      check_foreign(argument, owner, parameters);
    } else if (argument.kind == Value::Kind::none && needs_a_value(parameters[*index].front())) {
      source.error(argument.at, parameters[*index].front(), " cannot be None; give it a value, or leave it out");
    } else if (!given_.emplace(parameters[*index].front(), argument).second) {
      source.error(argument.at, parameters[*index].front(), " is given twice");
    }
  }
}

void Arguments::check_foreign(const Value& argument, std::string_view owner,
                              const std::vector<Parameter>& parameters) const {
  const ForeignArguments* known = find_foreign(owner, argument.key);
  if (known == nullptr) {
    const Names names = first_spellings(parameters);
    const std::string hint = suggestion(argument.key, names);
    source_.error(argument.key_at, callee_, " has no ", argument.key,
                  !hint.empty() || names.empty() ? hint : "; it takes " + listed(names));
  }
  if (known->harmless_values.empty()) {
    source_.warn(argument.key_at, callee_, " has no ", argument.key, "; it is ignored");
  } else if (!is_among(plain_spelling(sole_element(argument)), known->harmless_values)) {
    source_.error(argument.at, argument.key, " is ", shown(argument), ", but Headwise's ", callee_, " has only ",
                  argument.key, "=", known->harmless_values.front(), known->advice.empty() ? "" : "; ", known->advice);
  }
}

bool Arguments::is_none(std::string_view name) const { return given_.contains(name) && find(name) == nullptr; }

const Value* Arguments::find(std::string_view name) const {
  const auto found = given_.find(name);
  return found == given_.end() || found->second.kind == Value::Kind::none ? nullptr : &found->second;
}

Location Arguments::location(std::string_view name) const {
  const Value* value = find(name);
  return value != nullptr ? value->at : at_;
}

std::optional<Index> Arguments::size(std::string_view name, Index high) const {
  return find(name) != nullptr ? std::optional(as_size(source_, *find(name), name, high)) : std::nullopt;
}

std::optional<Index> Arguments::width(std::string_view name) const {
  return find(name) != nullptr ? std::optional(as_size(source_, sole_element(*find(name)), name)) : std::nullopt;
}

Index Arguments::required_size(std::string_view name, Index high) const {
  if (const auto given = size(name, high)) return *given;
  source_.error(at_, callee_, " needs ", name);
}

std::optional<double> Arguments::number(std::string_view name, double low, double high) const {
  return find(name) != nullptr ? std::optional(as_number(source_, *find(name), name, low, high)) : std::nullopt;
}

std::optional<double> Arguments::amount(std::string_view name, double high) const {
  return is_none(name) ? std::optional(0.0) : number(name, 0, high);
}

std::optional<bool> Arguments::flag(std::string_view name) const {
  const Value* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!is_among(value->text, {"true", "false"}))
    source_.error(value->at, name, " is ", shown(*value), "; expected true or false");
  return same_name(value->text, "true");
}

std::optional<std::size_t> Arguments::choice(std::string_view name, const std::vector<Parameter>& choices) const {
  const Value* value = find(name);
  if (value == nullptr) return std::nullopt;
  const std::size_t index = choose(source_, *value, name, choices);
  (void)Arguments(source_, *value, name, {});  // It may be a call, such as gelu(approximate=true).
  return index;
}

}  // namespace headwise::language
