// Text as a network's arrays.
#pragma once

#include <map>

#include "models/runtime/samples.h"

namespace headwise::runtime {

enum class TextTask : std::uint8_t {
  /// Its inputs are not just token ids, or it has several and is no encoder-decoder.
  none,
  /// One prediction for a sequence.
  whole,
  /// A prediction at each position, which may look ahead.
  each_token,
  /// A prediction of a class at each position, from the tokens so far.
  causal,
  encoder_decoder,
};

[[nodiscard]] inline bool has_spaced_words(const Language& language) {
  return language.source && language.source->rules().unit == Vocabulary::Unit::spaced_words;
}

/// A network that cannot look ahead is a language model, unless it `tags` words.
[[nodiscard]] TextTask text_task(const State& state, bool tags);
[[nodiscard]] inline TextTask text_task(const State& state) {
  return text_task(state, has_spaced_words(state.language));
}

/// Whether generate() makes sense: a causal model must predict tokens of its own vocabulary.
[[nodiscard]] bool generates(const State& state);

struct EncodedTexts {
  /// By the names that the data needs.
  std::map<std::string, Column> arrays;
  /// The texts that were cut to fit.
  Index truncated = 0;
  Index tokens = 0;
  Index unknown_tokens = 0;
};

/// Gives a model that has none the vocabulary of these texts. `targets` is for an encoder-decoder.
void learn_vocabulary(State& state, const std::vector<std::string>& texts, const std::vector<std::string>& targets,
                      std::optional<Vocabulary::Unit> unit, const Context& context);

/// Each text is a sample. With `in_windows`, a causal model's texts are instead joined by line breaks and cut into
/// windows, with the next tokens as labels. Without `targets`, an encoder-decoder gets only its first input.
[[nodiscard]] EncodedTexts encode_texts(const State& state, const std::vector<std::string>& texts,
                                        const std::vector<std::string>& targets, bool in_windows,
                                        const Context& context);

/// The tokens of `text`, or the ids that it lists if the model has no vocabulary.
[[nodiscard]] Ids read_tokens(const State& state, std::string_view text, const Context& context);

/// The longest sequence that an input takes.
[[nodiscard]] Index longest(const State& state, std::size_t input);

/// The length that the first input gets, if its longest text has `wanted` tokens.
[[nodiscard]] Index padded_length(const State& state, Index wanted);

/// Cuts or pads the first input's tokens to the length that the model needs.
[[nodiscard]] Ids fitted(const State& state, Ids ids);

}  // namespace headwise::runtime
