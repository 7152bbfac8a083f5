#include "models/runtime/text.h"

#include <algorithm>
#include <charconv>

#include "engine/core/fail.h"
#include "models/store/utf8.h"

namespace headwise::runtime {
namespace {

using Unit = Vocabulary::Unit;

/// For a causal model whose length is free.
constexpr Index default_window = 128;
/// Up to this many ids, a language model is taken to be one of characters.
constexpr Index max_character_ids = 1000;

const Node& input_node(const State& state, std::size_t input) {
  return state.graph.nodes[state.analysis.inputs[input].node];
}

bool has_free_length(const State& state, std::size_t input) {
  return input_node(state, input).shape[0] == language::free_length;
}

Index output_classes(const State& state) { return state.graph.nodes[state.graph.output].shape.back(); }

/// The first embedding of an input.
const Node& embedding_of(const State& state, std::size_t input) {
  const auto reads_it = [&](const Node& node) {
    return !node.inputs.empty() && node.inputs[0] == state.analysis.inputs[input].node;
  };
  return *std::ranges::find_if(state.graph.nodes, reads_it);
}

const Vocabulary& required(const std::optional<Vocabulary>& vocabulary) {
  if (!vocabulary) fail("the model has no vocabulary, since it was not trained on text; give it token ids");
  return *vocabulary;
}

/// Words, unless most texts are a single one, as names and dates are.
Unit usual_unit(const std::vector<std::string>& texts) {
  const auto spaced =
      std::ranges::count_if(texts, [](const std::string& text) { return text.find(' ') != std::string::npos; });
  return 2 * spaced >= std::ssize(texts) ? Unit::words : Unit::characters;
}

/// Ragged, and as long as its longest text.
Column encode_all(const Vocabulary& vocabulary, std::span<const std::string> texts, EncodedTexts& report,
                  Watch& watch) {
  Column column{.starts = {0}};
  for (const std::string& text : texts) {
    vocabulary.encode(text, column.ids, watch);
    column.length = column.size = larger(column.length, std::ssize(column.ids) - column.starts.back());
    report.unknown_tokens +=
        std::count(column.ids.begin() + column.starts.back(), column.ids.end(), Vocabulary::unknown);
    column.starts.push_back(std::ssize(column.ids));
  }
  report.tokens += std::ssize(column.ids);
  return column;
}

/// Puts each text between `before` and `after`, and cuts it to `length`. Adds those that were longer to `truncated`.
Column cut_to(const Column& texts, Index length, Index& truncated, Watch& watch, const Ids& before = {},
              const Ids& after = {}) {
  Column column{.length = length, .size = length, .starts = {0}};
  column.ids.reserve(texts.ids.size());
  for (Index sample = 0; sample < texts.count(); ++sample) {
    for (const std::span<const std::int32_t> part : {std::span(before), texts.ids_of(sample), std::span(after)})
      column.ids.insert(column.ids.end(), part.begin(), part.end());
    if (std::ssize(column.ids) > column.starts.back() + length) {
      column.ids.resize(column.starts.back() + length);
      ++truncated;
    }
    column.starts.push_back(std::ssize(column.ids));
    watch.advance(std::ssize(texts.ids_of(sample)));
  }
  return column;
}

void encode_windows(const State& state, const std::vector<std::string>& texts, EncodedTexts& result, Watch& watch) {
  std::string joined;
  for (const std::string& text : texts) {
    joined.append(&text == texts.data() ? "" : "\n").append(text);
    watch.advance(std::ssize(text));
  }
  const Ids ids = encode_all(required(state.language.source), {&joined, 1}, result, watch).ids;
  const Index pairs = std::ssize(ids) - 1;
  const Index length = has_free_length(state, 0) ? clamped(pairs, 1, state.language.length) : longest(state, 0);
  if (pairs < length) fail("the text has ", ids.size(), " tokens, and the network needs more than ", length);
  Column& x = result.arrays[input_node(state, 0).name] = {.length = length, .size = length};
  Column& y = result.arrays["y"] = x;
  for (Index start = 0; start < pairs; start += length) {
    // The last window overlaps the one before, so that none needs padding.
    const auto first = ids.begin() + smaller(start, pairs - length);
    x.ids.insert(x.ids.end(), first, first + length);
    y.ids.insert(y.ids.end(), first + 1, first + length + 1);
    watch.advance(length);
  }
}

}  // namespace

TextTask text_task(const State& state, bool tags) {
  const std::vector<InputRole>& inputs = state.analysis.inputs;
  if (inputs.size() > 2 || inputs[0].vocabulary == 0 || inputs.back().vocabulary == 0) return TextTask::none;
  const std::optional<std::size_t> stream = state.analysis.nodes[state.graph.output].stream;
  const bool is_causal = state.analysis.is_causal && predicts_classes(state.graph);
  if (inputs.size() == 2) return is_causal && stream == 1U ? TextTask::encoder_decoder : TextTask::none;
  if (!stream) return TextTask::whole;
  return is_causal && !tags ? TextTask::causal : TextTask::each_token;
}

bool generates(const State& state) {
  const TextTask task = text_task(state);
  const bool predicts_own_ids = state.language.source || output_classes(state) == state.analysis.inputs[0].vocabulary;
  return task == TextTask::encoder_decoder || (task == TextTask::causal && predicts_own_ids);
}

Index longest(const State& state, std::size_t input) {
  return has_free_length(state, input) ? state.analysis.inputs[input].max_length : input_node(state, input).shape[0];
}

// Without mask_zero, padding changes the result, so the length of the training data stays.
Index padded_length(const State& state, Index wanted) {
  if (!has_free_length(state, 0)) return longest(state, 0);
  const bool keeps_length = !embedding_of(state, 0).padding && state.language.length > 0;
  return clamped(keeps_length ? state.language.length : wanted, 1, longest(state, 0));
}

void learn_vocabulary(State& state, const std::vector<std::string>& texts, const std::vector<std::string>& targets,
                      std::optional<Unit> unit, const Context& context) {
  if (state.language.source) return;
  if (state.moments.steps > 0) fail("the model was trained on token ids, so it has no vocabulary for text");
  const bool tags = unit == Unit::spaced_words;
  const TextTask task = text_task(state, tags);
  if (task == TextTask::none)
    fail("the network ", state.graph.name,
         " does not read text: its inputs are not one sequence of token ids, or a source and a target");
  const Index size = state.analysis.inputs[0].vocabulary;
  const Index output_size = smaller(state.analysis.inputs.back().vocabulary, output_classes(state));
  Language language = state.language;
  Watch watch(context);
  const auto learn = [&](Unit usual, bool has_markers, const std::vector<std::string>& from, Index ids) {
    const Folding folding = task < TextTask::causal && !tags ? Folding::unicode : Folding::none;
    return Vocabulary::learn({unit.value_or(usual), folding, has_markers}, from, ids, watch);
  };
  if (task == TextTask::causal) {
    const Unit usual = output_size <= max_character_ids ? Unit::characters : Unit::words;
    language.source = language.target = learn(usual, false, texts, output_size);
  } else if (task == TextTask::encoder_decoder && embedding_of(state, 0).weights == embedding_of(state, 1).weights) {
    std::vector<std::string> both = texts;
    both.insert(both.end(), targets.begin(), targets.end());
    language.source = language.target = learn(usual_unit(both), true, both, output_size);
  } else {
    language.source = learn(usual_unit(texts), false, texts, size);
    if (task == TextTask::encoder_decoder) language.target = learn(usual_unit(targets), true, targets, output_size);
  }
  EncodedTexts unused;
  const Index length =
      task == TextTask::causal ? default_window : encode_all(required(language.source), texts, unused, watch).length;
  language.length = has_free_length(state, 0) ? smaller(length, longest(state, 0)) : longest(state, 0);
  state.language = std::move(language);
}

EncodedTexts encode_texts(const State& state, const std::vector<std::string>& texts,
                          const std::vector<std::string>& targets, bool in_windows, const Context& context) {
  EncodedTexts result;
  Watch watch(context);
  if (in_windows && text_task(state) == TextTask::causal) {
    encode_windows(state, texts, result, watch);
    return result;
  }
  const Column sources = encode_all(required(state.language.source), texts, result, watch);
  result.arrays[input_node(state, 0).name] =
      cut_to(sources, padded_length(state, sources.length), result.truncated, watch);
  if (text_task(state) != TextTask::encoder_decoder || targets.empty()) return result;

  const Column decoded = encode_all(required(state.language.target), targets, result, watch);
  const Index length = has_free_length(state, 1) ? smaller(decoded.length + 1, longest(state, 1)) : longest(state, 1);
  result.arrays["y"] = cut_to(decoded, length, result.truncated, watch, {}, {Vocabulary::end});
  Index counted_already = 0;
  result.arrays[input_node(state, 1).name] = cut_to(decoded, length, counted_already, watch, {Vocabulary::start});
  return result;
}

Ids read_tokens(const State& state, std::string_view text, const Context& context) {
  if (text_task(state) == TextTask::none) fail("the network ", state.graph.name, " does not read text; give it arrays");
  Ids ids;
  Watch watch(context);
  if (state.language.source) {
    state.language.source->encode(text, ids, watch);
    return ids;
  }
  constexpr std::string_view separators = " ,;\t\r\n[]";
  const Index limit = state.analysis.inputs[0].vocabulary;
  for (std::size_t at = text.find_first_not_of(separators); at < text.size();
       at = text.find_first_not_of(separators, at)) {
    const std::string_view word = text.substr(at, text.find_first_of(separators, at) - at);
    std::int32_t id = -1;
    if (std::from_chars(word.data(), word.data() + word.size(), id).ptr != word.data() + word.size() || id < 0 ||
        id >= limit) {
      fail("the text has '", as_utf8(word.substr(0, 40)), "'; expected token ids from 0 to ", limit - 1,
           ", since the model was not trained on text and has no vocabulary");
    }
    ids.push_back(id);
    at += word.size();
    watch.advance(std::ssize(word));
  }
  return ids;
}

Ids fitted(const State& state, Ids ids) {
  if (ids.empty()) fail("the text has no tokens");
  const Index length = padded_length(state, std::ssize(ids));
  const bool may_pad = embedding_of(state, 0).padding || state.analysis.is_causal;
  if (!state.language.source && (std::ssize(ids) > length || (std::ssize(ids) < length && !may_pad))) {
    fail("the text has ", ids.size(), " token ids; expected ", may_pad || has_free_length(state, 0) ? "at most " : "",
         length);
  }
  ids.resize(length);
  return ids;
}

}  // namespace headwise::runtime
