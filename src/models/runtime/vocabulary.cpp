#include "models/runtime/vocabulary.h"

#include <algorithm>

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

bool needs_space(std::string_view before, std::string_view after) {
  const auto is_one_of = [](std::string_view token, std::string_view marks) {
    return token.empty() || (token.size() == 1 && marks.find(token[0]) != std::string_view::npos) ||
           is_unspaced(take_character(token));
  };
  return !is_one_of(before, "([{\n-/") && !is_one_of(after, ".,;:!?)]}%\n-/");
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

std::string Vocabulary::decode(const Ids& ids, std::int32_t previous) const {
  std::string text;
  for (const std::int32_t id : ids) {
    if (rules_.unit == Unit::words && previous != padding && needs_space(tokens_.at(previous), tokens_.at(id)))
      text += ' ';
    text += tokens_.at(id);
    previous = id;
  }
  return text;
}

}  // namespace headwise::runtime
