// Expands macros and repeats, and works out arithmetic and HPO.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/language/names.h"
#include "models/language/syntax.h"

namespace headwise::language {

/// The layers in a flat row, with marks where blocks begin and end.
struct Step {
  enum class Kind : std::uint8_t { layer, begin_block, end_block, end_residual };

  Kind kind;
  /// A layer's name and constant arguments. A mark has only a location.
  Value call;
};

class Expander {
 public:
  /// `built_ins` are the layers' names, which macros may shadow.
  Expander(Source& source, const std::vector<Macro>& macros, const Names& built_ins);

  [[nodiscard]] std::vector<Step> expand(const std::vector<Item>& items);

  /// A value outside any macro, as a constant.
  [[nodiscard]] Value evaluate(const Value& value) { return evaluate(value, {}, 0); }

  [[nodiscard]] Names macro_names() const;

 private:
  using Scope = std::map<std::string_view, Value>;

  Value evaluate(const Value& value, const Scope& scope, int depth);
  Value calculate(const Value& operation, const Scope& scope, int depth);
  Value first_choice(const Value& search);
  void expand_block(const std::vector<Item>& items, const Scope& scope, Location at, Step::Kind end);
  void expand_once(const Item& item, const Scope& scope);
  void expand_macro(const Macro& macro, const Value& call);
  Index repeat_count(const Item& item, const Scope& scope);
  /// Counts one step against max_expansion_steps.
  void count_step(Location at);

  Source& source_;

  std::map<std::string, const Macro*> macros_;
  std::vector<const Macro*> active_;
  std::vector<Step> steps_;
  Index steps_taken_ = 0;
  Index layers_ = 0;
  int depth_ = 0;
};

}  // namespace headwise::language
