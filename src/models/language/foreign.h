// The arguments of Keras and PyTorch that Headwise has no parameter for. People paste them, so those that change no
// number are let through.
#pragma once

#include <string_view>

#include "models/language/names.h"

namespace headwise::language {

struct ForeignArguments {
  /// What takes them: layers, or "loss", "optimizer", "train" and so on. Empty for everything.
  Names owners;
  Names names;
  /// The values that describe what Headwise does anyway. Empty if no value would change a number.
  Names harmless_values = {};
  /// What to write in the place of any other value.
  std::string_view advice = {};
};

/// Null if nothing is known about this argument of `owner`.
[[nodiscard]] const ForeignArguments* find_foreign(std::string_view owner, std::string_view name);

}  // namespace headwise::language
