#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/core/watch.h"
#include "models/runtime/letter_case.h"

namespace headwise::runtime {

using Ids = std::vector<std::int32_t>;

/// Text to token ids. Saved models depend on how it cuts text, so a change needs a new Unit.
/// python/headwise/_models/export/tokenizer.py states the same rules as regular expressions.
class Vocabulary {
 public:
  /// A word is a run of letters and digits. Each mark of punctuation, ideograph and emoji is a word of its own.
  /// A tagger's text is cut already, so its spaced words are whatever stands between spaces.
  enum class Unit : std::uint8_t { words, characters, spaced_words };
  /// As model files have them.
  static constexpr std::array<std::string_view, 3> unit_names{"words", "characters", "spaced_words"};
  [[nodiscard]] static Unit unit_named(std::string_view name);

  struct Rules {
    Unit unit;
    /// For text that is only read, never generated: letters lose their case, and a line break is a space.
    Folding folding;
    /// Whether `start` and `end` exist.
    bool has_markers;
  };

  static constexpr std::int32_t padding = 0, unknown = 1, start = 2, end = 3;

  /// `tokens` begins with names for the reserved ids.
  Vocabulary(const Rules& rules, std::vector<std::string> tokens);

  /// Keeps the commonest tokens, up to `size` ids in all.
  [[nodiscard]] static Vocabulary learn(const Rules& rules, std::span<const std::string> texts, Index size,
                                        Watch& watch);

  /// Appends to `ids`.
  void encode(std::string_view text, Ids& ids, Watch& watch) const;

  [[nodiscard]] const Rules& rules() const { return rules_; }
  [[nodiscard]] const std::vector<std::string>& tokens() const { return tokens_; }
  [[nodiscard]] std::int32_t reserved() const { return rules_.has_markers ? 4 : 2; }

 private:
  Rules rules_;
  std::vector<std::string> tokens_;
  std::unordered_map<std::string, std::int32_t> ids_;
};

/// Turns ids into text, one at a time. Words' ids do not store spacing, so it follows the usual rules of punctuation.
class Detokenizer {
 public:
  explicit Detokenizer(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  /// The token, after a space if it needs one.
  std::string next(std::int32_t id);

 private:
  const Vocabulary& vocabulary_;
  std::string_view last_, before_last_;
  bool joins_next_ = true, in_double_quotes_ = false, in_single_quotes_ = false;
};

}  // namespace headwise::runtime
