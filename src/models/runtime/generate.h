// Running a model on one text, and generating from many.
#pragma once

#include "models/runtime/inference.h"

namespace headwise::runtime {

inline constexpr Index max_generated_tokens = 1'000'000;

/// What the model reads for `text`. An encoder-decoder's target is its own likeliest output.
[[nodiscard]] Samples sample_of_text(const State& state, std::string_view text, const Context& context);

[[nodiscard]] Array predict_text(const State& state, std::string_view text, const Context& context);

/// `on_text` gets each new piece as it comes.
[[nodiscard]] std::string generate(const State& state, std::string_view text, const GenerateOptions& options,
                                   const Context& context, const std::function<void(const std::string&)>& on_text = {});

struct Translations {
  std::vector<std::string> texts;
  /// Those that have the same tokens as their targets.
  Index matches = 0;
  /// Those that reached max_tokens or the decoder's length before their end.
  Index unfinished = 0;
};

/// What an encoder-decoder generates for each of `sources`, which run in batches. `targets` is empty, or has a text
/// for each source, of which empty ones match nothing.
[[nodiscard]] Translations translate(const State& state, const Column& sources, const std::vector<std::string>& targets,
                                     const GenerateOptions& options, const Context& context, const Progress& progress);

}  // namespace headwise::runtime
