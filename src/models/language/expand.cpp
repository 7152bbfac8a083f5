#include "models/language/expand.h"

#include <algorithm>
#include <cmath>

#include "models/language/arguments.h"
#include "models/language/limits.h"

namespace headwise::language {

Expander::Expander(Source& source, const std::vector<Macro>& macros, const Names& built_ins) : source_(source) {
  for (const Macro& macro : macros) {
    if (!macros_.emplace(folded(macro.name), &macro).second)
      source.error(macro.at, "the macro ", macro.name, " is defined twice");
    if (is_residual(macro.name)) source.error(macro.at, macro.name, " is a keyword, and cannot name a macro");
    if (is_among(macro.name, built_ins)) source.warn(macro.at, "this macro shadows the built-in layer ", macro.name);
  }
}

Names Expander::macro_names() const {
  return names_of(macros_, [](const auto& entry) { return entry.second->name; });
}

std::vector<Step> Expander::expand(const std::vector<Item>& items) {
  expand_block(items, {}, 0, Step::Kind::end_block);
  return std::move(steps_);
}

void Expander::count_step(Location at) {
  if (++steps_taken_ > max_expansion_steps)
    source_.error(at, "expanding this takes more than the limit of ", max_expansion_steps, " steps");
}

Value Expander::evaluate(const Value& value, const Scope& scope, int depth) {
  count_step(value.at);
  if (depth > 4 * max_nesting) source_.error(value.at, "this value is nested deeper than the limit of ", max_nesting);
  Value result{value.kind, value.at, value.text, value.number};
  // Inside a macro, a parameter may be written without its $.
  const auto bound =
      value.kind == Value::Kind::variable || value.kind == Value::Kind::name ? scope.find(value.text) : scope.end();
  if (bound != scope.end()) {
    result = evaluate(bound->second, {}, depth + 1);
  } else if (value.kind == Value::Kind::variable) {
    const Names names = names_of(scope, &Scope::value_type::first);
    source_.error(value.at, "$", value.text, " is not a parameter of a macro here", suggestion(value.text, names));
  } else if (value.kind == Value::Kind::operation) {
    result = calculate(value, scope, depth);
  } else {
    for (const Value& part : value.parts) result.parts.push_back(evaluate(part, scope, depth + 1));
    if (value.kind == Value::Kind::call && same_name(value.text, "HPO")) result = first_choice(result);
  }
  result.key = value.key;
  result.key_at = value.key_at;
  return result;
}

/// A chain of operators, from left to right. Each operand has its operator as its key.
Value Expander::calculate(const Value& operation, const Scope& scope, int depth) {
  double total = 0;
  for (const Value& part : operation.parts) {
    const Value operand = evaluate(part, scope, depth + 1);
    if (operand.kind != Value::Kind::number) source_.error(part.at, "arithmetic needs a number here");
    if (part.key == "/" && operand.number == 0) source_.error(part.key_at, "this divides by zero");
    if (part.key.empty() || part.key == "+") total += operand.number;
    if (part.key == "-") total -= operand.number;
    if (part.key == "*") total *= operand.number;
    if (part.key == "/") total /= operand.number;
  }
  if (!std::isfinite(total)) source_.error(operation.at, "the result of this is too large");
  return {Value::Kind::number, operation.at, {}, total};
}

Value Expander::first_choice(const Value& search) {
  const Names kinds{"choice", "categorical", "range", "log_range"};
  if (search.parts.size() != 1 || search.parts[0].kind != Value::Kind::call)
    source_.error(search.at, "HPO takes one of ", listed(kinds));
  const Value& space = search.parts[0];
  if (!is_among(space.text, kinds))
    source_.error(space.at, "HPO takes one of ", listed(kinds), suggestion(space.text, kinds));
  const bool in_a_list = space.parts.size() == 1 && space.parts[0].kind == Value::Kind::list;
  const std::vector<Value>& values = in_a_list ? space.parts[0].parts : space.parts;
  const auto first = std::ranges::find_if(values, [](const Value& value) { return !same_name(value.key, "step"); });
  if (first == values.end()) source_.error(space.at, space.text, " needs at least one value");
  source_.warn(search.at, "no search is run: HPO takes its first value", first->text.empty() ? "" : ", ", first->text);
  return *first;
}

Index Expander::repeat_count(const Item& item, const Scope& scope) {
  double count = 1;
  for (const Value& repeat : item.repeats) {
    const Value times = evaluate(repeat, scope, 0);
    if (times.kind != Value::Kind::number || times.number < 1 || times.number != std::floor(times.number)) {
      source_.error(repeat.at, "expected a whole number of repeats, 1 or more");
    }
    count *= times.number;
    if (count > max_layers)
      source_.error(repeat.at, "this repeats more often than the limit of ", max_layers, " layers");
  }
  return static_cast<Index>(count);
}

void Expander::expand_block(const std::vector<Item>& items, const Scope& scope, Location at, Step::Kind end) {
  if (++depth_ > max_nesting) source_.error(at, "blocks and macros are nested deeper than the limit of ", max_nesting);
  steps_.push_back({Step::Kind::begin_block, {.at = at}});
  for (const Item& item : items) {
    for (Index left = repeat_count(item, scope); left > 0; --left) expand_once(item, scope);
  }
  steps_.push_back({end, {.at = at}});
  --depth_;
}

void Expander::expand_once(const Item& item, const Scope& scope) {
  const Location at = item.call.at;
  count_step(at);
  if (item.is_block() || is_residual(item.call.text)) {
    if (!item.call.parts.empty()) (void)Arguments(source_, evaluate(item.call, scope, 0), "Residual", {});
    expand_block(item.body, scope, at, item.is_block() ? Step::Kind::end_block : Step::Kind::end_residual);
    return;
  }
  Value call{Value::Kind::call, at, item.call.text};
  for (const Value& argument : item.call.parts) call.parts.push_back(evaluate(argument, scope, 0));
  if (const auto macro = macros_.find(folded(call.text)); macro != macros_.end()) {
    expand_macro(*macro->second, call);
    return;
  }
  if (++layers_ > max_layers) source_.error(at, "the network has more than the limit of ", max_layers, " layers");
  steps_.push_back({Step::Kind::layer, std::move(call)});
}

/// Binds the arguments, and then the defaults, which may refer to them.
void Expander::expand_macro(const Macro& macro, const Value& call) {
  if (std::ranges::find(active_, &macro) != active_.end())
    source_.error(call.at, "the macro ", macro.name, " calls itself");
  Names names;
  for (const Value& parameter : macro.parameters) {
    count_step(call.at);
    names.push_back(parameter.key);
  }
  const std::set<std::string_view> known(names.begin(), names.end());
  Scope scope;
  for (std::size_t index = 0; index < call.parts.size(); ++index) {
    const Value& argument = call.parts[index];
    if (argument.key.empty() && index >= names.size())
      source_.error(argument.at, macro.name, " takes ", names.size(), " arguments");
    const std::string_view name = argument.key.empty() ? names[index] : argument.key;
    if (!known.contains(name))
      source_.error(argument.key_at, macro.name, " has no parameter ", name, suggestion(name, names));
    if (!scope.emplace(name, argument).second) source_.error(argument.at, name, " is given twice");
  }
  for (const Value& parameter : macro.parameters) {
    if (scope.contains(parameter.key)) continue;
    if (parameter.kind == Value::Kind::variable && parameter.text.empty())
      source_.error(call.at, macro.name, " needs ", parameter.key);
    scope.emplace(parameter.key, evaluate(parameter, scope, 0));
  }
  active_.push_back(&macro);
  expand_block(macro.body, scope, call.at, Step::Kind::end_block);
  active_.pop_back();
}

}  // namespace headwise::language
