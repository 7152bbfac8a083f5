// Matches a call's constant arguments to parameters, and reads them as typed values.
#pragma once

#include <map>
#include <optional>

#include "models/language/limits.h"
#include "models/language/names.h"
#include "models/language/syntax.h"

namespace headwise::language {

/// A parameter's name, then any other spellings.
using Parameter = Names;

class Arguments {
 public:
  /// `parameters` are in positional order. Any other argument is an error, unless foreign.h knows that it changes no
  /// number of `owner`.
  Arguments(Source& source, const Value& call, std::string_view owner, const std::vector<Parameter>& parameters);

  /// Whether it was given as None.
  [[nodiscard]] bool is_none(std::string_view name) const;

  /// Null if it was not given, or was None.
  [[nodiscard]] const Value* find(std::string_view name) const;
  /// Where it was given, or else where the call is.
  [[nodiscard]] Location location(std::string_view name) const;

  /// Throws an error that points to the location of `name`.
  template <class... Parts>
  [[noreturn]] void error_at(std::string_view name, const Parts&... parts) const {
    source_.error(location(name), parts...);
  }

  [[nodiscard]] std::optional<Index> size(std::string_view name, Index high = max_size) const;
  /// A size that may be written as a shape of one axis: 64, [64] or (64,).
  [[nodiscard]] std::optional<Index> width(std::string_view name) const;
  [[nodiscard]] Index required_size(std::string_view name, Index high = max_size) const;
  [[nodiscard]] std::optional<double> number(std::string_view name, double low, double high) const;
  /// A number from 0, of which None is none at all.
  [[nodiscard]] std::optional<double> amount(std::string_view name, double high) const;
  [[nodiscard]] std::optional<bool> flag(std::string_view name) const;
  /// A flag that is true unless it is given. None is false, as in Keras and PyTorch.
  [[nodiscard]] bool is_left_on(std::string_view name) const { return flag(name).value_or(!is_none(name)); }

  /// The index of the choice that the argument spells.
  [[nodiscard]] std::optional<std::size_t> choice(std::string_view name, const std::vector<Parameter>& choices) const;

 private:
  void check_foreign(const Value& argument, std::string_view owner, const std::vector<Parameter>& parameters) const;

  Source& source_;
  std::string_view callee_;
  Location at_;
  std::map<std::string_view, Value> given_;
};

/// Throws unless `value` spells one of `choices`.
[[nodiscard]] std::size_t choose(const Source& source, const Value& value, std::string_view meaning,
                                 const std::vector<Parameter>& choices);

[[nodiscard]] double as_number(const Source& source, const Value& value, std::string_view meaning, double low,
                               double high);

[[nodiscard]] Index as_size(const Source& source, const Value& value, std::string_view meaning, Index high = max_size);

}  // namespace headwise::language
