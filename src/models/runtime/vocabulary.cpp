#include "models/runtime/vocabulary.h"

#include <algorithm>
#include <utility>

#include "engine/core/fail.h"
#include "models/store/utf8.h"

namespace headwise::runtime {
namespace {

bool within(char32_t character, char32_t first, char32_t last) { return character >= first && character <= last; }

bool is_space(char32_t c) {
  return c <= ' ' || within(c, 0x7f, 0xa0) || within(c, 0x2000, 0x200b) || within(c, 0x2028, 0x202f) || c == 0x3000 ||
         c == 0xfeff;
}

/// Chinese and Japanese, which are written without spaces.
bool is_unspaced(char32_t c) {
  return within(c, 0x2e80, 0x9fff) || within(c, 0xff01, 0xff65) || within(c, 0x20000, 0x323af);
}

bool stands_alone(char32_t c) {
  if (c < 0x80) return !within(c, '0', '9') && !within(c | 0x20U, 'a', 'z') && c != '_';
  return within(c, 0xa1, 0xbf) || within(c, 0x2010, 0x2bff) || within(c, 0x1f000, 0x1faff) || is_unspaced(c);
}

/// Word processors and spreadsheets curl quotes as people type.
char32_t straightened(char32_t c) {
  if (within(c, 0x2018, 0x2019)) return '\'';
  return within(c, 0x201c, 0x201d) ? '"' : c;
}

template <class Visit>
void for_each_token(const Vocabulary::Rules& rules, std::string_view text, Watch& watch, const Visit& visit) {
  const bool by_words = rules.unit != Vocabulary::Unit::characters;
  const bool only_at_spaces = rules.unit == Vocabulary::Unit::spaced_words;
  std::string token;
  const auto end_token = [&] {
    if (!token.empty()) visit(token);
    token.clear();
  };
  const auto add = [&](char32_t c) {
    const bool inside_word =
        c == '\'' && !token.empty() && !text.empty() && !stands_alone(static_cast<unsigned char>(text[0]));
    const bool alone = !by_words || is_space(c) || (!only_at_spaces && stands_alone(c) && !inside_word);
    if (alone) end_token();
    if (!by_words || !is_space(c) || (c == '\n' && !only_at_spaces)) append_character(token, c);
    if (alone) end_token();
  };
  while (!text.empty()) {
    const std::optional<char32_t> next = take_valid_character(text);
    if (!next) fail("the text is not UTF-8");
    char32_t c = by_words ? straightened(*next) : *next;
    if (rules.folding != Folding::none && is_space(c)) c = ' ';
    const auto [first, second, third] = folded(c, rules.folding);
    add(first);
    if (second != 0) add(second);
    if (third != 0) add(third);
    watch.advance(0);
  }
  end_token();
  watch.advance(0);
}

/// The first character of a word that stands alone, which is all of it, or else 0.
char32_t mark_of(std::string_view token) {
  const char32_t first = token.empty() ? 0 : take_character(token);
  return stands_alone(first) ? first : 0;
}

bool is_one_of(char32_t mark, std::u32string_view marks) { return marks.find(mark) != std::u32string_view::npos; }

/// Whether the words are one number or time, as in 3.14, 1,200 and 12:30. Four digits beside a comma are more often a
/// year, as in May 5, 2020.
bool is_one_number(std::string_view before, char32_t mark, std::string_view after) {
  constexpr std::string_view digits = "0123456789";
  if (!is_one_of(mark, U".,:")) return false;
  const std::size_t left = before.size() - (before.find_last_not_of(digits) + 1);
  const std::size_t right = std::min(after.find_first_not_of(digits), after.size());
  return left > 0 && right > 0 && (mark != ',' || (left < 4 && right < 4));
}

/// A flat hash table. With millions of tokens, std::unordered_map takes a second to grow or to be freed, and nothing
/// can interrupt that.
class TokenCounts {
 public:
  void add(const std::string& token, Watch& watch) {
    if (2 * counts_.size() >= slots_.size()) {
      slots_.assign(2 * slots_.size(), none);
      for (std::size_t index = 0; index < counts_.size(); ++index, watch.advance(0))
        slot_of(counts_[index].first) = index;
    }
    std::size_t& slot = slot_of(token);
    if (slot == none) {
      slot = counts_.size();
      counts_.emplace_back(token, 0);
    }
    ++counts_[slot].second;
  }

  /// Equally common tokens are in the order of their bytes.
  void append_commonest(Index most, std::vector<std::string>& tokens, Watch& watch) && {
    const auto end = counts_.begin() + smaller(most, std::ssize(counts_));
    std::ranges::partial_sort(counts_, end, [&](const Count& a, const Count& b) {
      watch.advance(0);
      return a.second != b.second ? a.second > b.second : a.first < b.first;
    });
    for (auto count = counts_.begin(); count != end; ++count) tokens.push_back(std::move(count->first));
  }

 private:
  using Count = std::pair<std::string, Index>;
  static constexpr std::size_t none = ~std::size_t{0};

  std::size_t& slot_of(const std::string& token) {
    for (std::size_t hash = std::hash<std::string>()(token);; ++hash) {
      std::size_t& slot = slots_[hash & (slots_.size() - 1)];
      if (slot == none || counts_[slot].first == token) return slot;
    }
  }

  std::vector<Count> counts_;
  /// Places in `counts_`. Their number is a power of two.
  std::vector<std::size_t> slots_ = std::vector<std::size_t>(64, none);
};

}  // namespace

Vocabulary::Vocabulary(const Rules& rules, std::vector<std::string> tokens)
    : rules_(rules), tokens_(std::move(tokens)) {
  if (std::ssize(tokens_) <= reserved()) fail("the vocabulary has no tokens: the text is empty");
  for (std::int32_t id = reserved(); id < std::ssize(tokens_); ++id) ids_.emplace(tokens_[id], id);
}

Vocabulary::Unit Vocabulary::unit_named(std::string_view name) {
  const auto index = std::ranges::find(unit_names, name) - unit_names.begin();
  if (index == std::ssize(unit_names)) fail("its text is cut by unknown rules");
  return static_cast<Unit>(index);
}

Vocabulary Vocabulary::learn(const Rules& rules, std::span<const std::string> texts, Index size, Watch& watch) {
  std::vector<std::string> tokens{"<pad>", "<unk>"};
  if (rules.has_markers) tokens.insert(tokens.end(), {"<start>", "<end>"});
  if (size <= std::ssize(tokens))
    fail("the network has only ", size, " token ids, and text needs more than the ", tokens.size(), " reserved ones");
  TokenCounts counts;
  for (const std::string& text : texts)
    for_each_token(rules, text, watch, [&](const std::string& token) { counts.add(token, watch); });
  std::move(counts).append_commonest(size - std::ssize(tokens), tokens, watch);
  return {rules, std::move(tokens)};
}

void Vocabulary::encode(std::string_view text, Ids& ids, Watch& watch) const {
  for_each_token(rules_, text, watch, [&](const std::string& token) {
    const auto found = ids_.find(token);
    ids.push_back(found == ids_.end() ? unknown : found->second);
  });
}

std::string Detokenizer::next(std::int32_t id) {
  const std::string& token = vocabulary_.tokens().at(id);
  if (vocabulary_.rules().unit != Vocabulary::Unit::words) return token;
  const char32_t mark = mark_of(token);
  const char32_t last_mark = mark_of(last_);
  const bool closes = (mark == '"' && in_double_quotes_) || (mark == '\'' && in_single_quotes_);
  // After one of these marks, a hyphen is a minus sign.
  const bool is_hyphen = mark == '-' && !is_one_of(last_mark, U",:;=");
  const bool joins = joins_next_ || closes || is_hyphen || is_one_of(mark, U".,;:!?)]}%\n/\u2026") ||
                     is_unspaced(mark) || is_one_number(before_last_, last_mark, token);
  joins_next_ = (is_one_of(mark, U"([{\n-/\"'\u201e\u00a1\u00bf") && !closes) || is_unspaced(mark);
  // A line's end closes both, so that one stray mark does not reverse all that follow.
  if (is_one_of(mark, U"\"\u201e\n")) in_double_quotes_ = mark != '\n' && !closes;
  if (is_one_of(mark, U"'\n")) in_single_quotes_ = mark != '\n' && !closes;
  before_last_ = std::exchange(last_, token);
  return joins ? token : ' ' + token;
}

}  // namespace headwise::runtime
