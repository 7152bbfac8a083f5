#include "models/runtime/generate.h"

#include <algorithm>
#include <cmath>

#include "engine/core/fail.h"
#include "engine/layer/random.h"
#include "models/runtime/text.h"

namespace headwise::runtime {
namespace {

/// What a causal model looks back over if nothing else limits it.
constexpr Index max_context = 1024;

/// `scores` are logits, or else probabilities. Adding Gumbel noise and taking the largest draws from their softmax.
std::int32_t choose(const float* scores, Range candidates, bool are_logits, double temperature, Random& random) {
  Index best = candidates.begin;
  double best_score = -INFINITY;
  for (Index id = candidates.begin; id < candidates.end; ++id) {
    double score = are_logits ? scores[id] : std::log(scores[id]);
    if (std::isnan(score)) fail<std::runtime_error>("the model's output is NaN");
    if (temperature > 0) score -= temperature * std::log(-std::log(random.uniform()));
    if (score > best_score) best = id;
    best_score = std::max(best_score, score);
  }
  return static_cast<std::int32_t>(best);
}

void check_can_generate(const State& state, const GenerateOptions& options) {
  if (!generates(state))
    fail("the network ", state.graph.name,
         " cannot generate: it is neither a causal model of its own tokens nor an encoder-decoder");
  if (text_task(state) == TextTask::encoder_decoder && !state.language.target) {
    fail("the model was not trained on text, so it has no tokens that start and end a target");
  }
  if (options.max_tokens < 0 || options.max_tokens > max_generated_tokens) {
    fail("max_tokens is ", options.max_tokens, "; expected 0 to ", max_generated_tokens);
  }
  if (!std::isfinite(options.temperature) || options.temperature < 0)
    fail("temperature is ", options.temperature, "; expected 0 or more");
}

Samples one_sample(const std::vector<Ids>& inputs) {
  Samples samples;
  samples.count = 1;
  for (const Ids& ids : inputs) samples.inputs.push_back({std::ssize(ids), std::ssize(ids), ids});
  return samples;
}

/// An encoder that attends to the decoder changes with every token.
bool can_cache(const State& state) {
  const auto is_decoder = [&](NodeId id) {
    return state.analysis.nodes[id].stream == state.analysis.nodes[state.graph.output].stream;
  };
  return std::ranges::none_of(state.graph.nodes, [&](const Node& node) {
    return !node.inputs.empty() && !is_decoder(node.inputs[0]) && is_decoder(node.inputs.back());
  });
}

/// The ids that may be generated.
Range candidates_of(const State& state) {
  if (const std::optional<Vocabulary>& vocabulary = state.language.target) {
    const bool decodes = text_task(state) == TextTask::encoder_decoder;
    return {decodes ? Vocabulary::end : vocabulary->reserved(), std::ssize(vocabulary->tokens())};
  }
  const Node& output = state.graph.nodes[state.graph.output];
  return {output.padding ? 1 : 0, smaller(output.shape.back(), state.analysis.inputs.back().vocabulary)};
}

/// Calls `visit(id)`. Once the window slides, every position in it has changed, so from then on each token runs all of
/// it again.
template <class Visit>
void generate_ids(const State& state, std::string_view text, const GenerateOptions& options, const Context& context,
                  const Visit& visit) {
  check_can_generate(state, options);
  const bool decodes = text_task(state) == TextTask::encoder_decoder;
  const std::optional<Vocabulary>& vocabulary = state.language.target;
  const Ids given = read_tokens(state, text, context);
  if (given.empty()) fail("the text has no tokens");
  Ids tokens = decodes ? Ids{Vocabulary::start} : given;
  const Index usual = !decodes && vocabulary ? state.language.length : max_context;
  const Index window = std::min({longest(state, decodes ? 1 : 0), usual, std::ssize(tokens) + options.max_tokens});
  Samples samples = one_sample(decodes ? std::vector{fitted(state, given), Ids(window)} : std::vector(1, Ids(window)));
  const Workload workload(state, samples, context);
  Pass pass(workload, Mode::generate, {});
  Team team(context);

  const Range candidates = candidates_of(state);
  Random random(options.seed);
  const Index only_sample = 0;
  const bool caches = can_cache(state);
  for (Index step = 0; step < (decodes ? smaller(options.max_tokens, window) : options.max_tokens); ++step) {
    const Index length = smaller(std::ssize(tokens), window);
    std::copy(tokens.end() - length, tokens.end(), samples.inputs.back().ids.begin());
    const Index cached = caches && step > 0 && length == std::ssize(tokens) ? length - 1 : 0;
    pass.forward({.samples = {&only_sample, 1}, .output_length = length, .cached = cached}, team);
    const std::int32_t id =
        choose(pass.output().row(length - 1 - cached), candidates, gives_logits(state), options.temperature, random);
    if (decodes && id == Vocabulary::end) break;
    visit(id);
    tokens.push_back(id);
  }
}

bool has_ended(const Ids& ids) { return !ids.empty() && ids.back() == Vocabulary::end; }

/// Generates up to `window` ids for each chosen source, with the one that ends it. `progress` counts those that ended.
std::vector<Ids> translate_within(const State& state, const Column& sources, std::span<const Index> chosen,
                                  Index window, const GenerateOptions& options, const Context& context,
                                  const Progress& progress) {
  Samples samples;
  samples.count = std::ssize(chosen);
  samples.inputs = {{.length = sources.length, .size = sources.length, .starts = {0}},
                    {.length = window, .size = window, .ids = Ids(samples.count * window)}};
  Ids& read = samples.inputs[1].ids;
  for (Index sample = 0; sample < samples.count; ++sample) {
    Column& own = samples.inputs[0];
    const std::span<const std::int32_t> ids = sources.ids_of(chosen[sample]);
    own.ids.insert(own.ids.end(), ids.begin(), ids.end());
    own.starts.push_back(std::ssize(own.ids));
    read[sample * window] = Vocabulary::start;
  }
  const Range candidates = candidates_of(state);
  const bool caches = can_cache(state);
  std::vector<Ids> results(samples.count);
  const auto generate_micro_batch = [&](Pass& pass, MicroBatch batch, Team& team) {
    const Index count = std::ssize(batch.samples);
    std::vector<Random> randoms(count, Random(options.seed));
    Index ended = 0;
    for (Index step = 0; step < window && ended < count; ++step) {
      batch.output_length = step + 1;
      batch.cached = caches ? step : 0;
      pass.forward(batch, team);
      for (Index index = 0; index < count; ++index) {
        Ids& ids = results[batch.samples[index]];
        if (has_ended(ids)) continue;
        const float* scores = pass.output().row((index + 1) * (step + 1 - batch.cached) - 1);
        ids.push_back(choose(scores, candidates, gives_logits(state), options.temperature, randoms[index]));
        if (has_ended(ids)) ++ended;
        if (step + 1 < window) read[batch.samples[index] * window + step + 1] = ids.back();
      }
    }
    return ended;
  };
  const Workload workload(state, samples, context);
  Index ended = 0;
  SampleLoop(workload, Mode::generate, first_indices(samples.count), 0, context)
      .run<Index>(generate_micro_batch, [&](Index more) { progress(ended += more, samples.count); });
  return results;
}

/// A batch runs until its longest translation ends, and holds room for its window. So all begin in large batches with a
/// short window, and those that outgrow it begin again in smaller batches with a longer one.
std::vector<Ids> translate_rows(const State& state, const Column& sources, Range rows, const GenerateOptions& options,
                                const Context& context, const Progress& progress) {
  constexpr Index first_window = 32;
  const Index limit = std::min({longest(state, 1), max_context, options.max_tokens});
  std::vector<Ids> results(rows.size());
  std::vector<Index> pending;
  for (Index row = rows.begin; row < rows.end; ++row) pending.push_back(row);
  for (Index window = 0; window < limit && !pending.empty();) {
    window = smaller(larger(4 * window, first_window), limit);
    const auto report = [&](Index ended, Index count) {
      if (progress) progress(rows.end - count + ended, sources.count());
    };
    std::vector<Ids> found = translate_within(state, sources, pending, window, options, context, report);
    for (std::size_t index = 0; index < found.size(); ++index)
      results[pending[index] - rows.begin] = std::move(found[index]);
    std::erase_if(pending, [&](Index row) { return has_ended(results[row - rows.begin]); });
  }
  return results;
}

}  // namespace

Translations translate(const State& state, const Column& sources, const std::vector<std::string>& targets,
                       const GenerateOptions& options, const Context& context, const Progress& progress) {
  constexpr Index rows_at_once = 8192;
  check_can_generate(state, options);
  if (text_task(state) != TextTask::encoder_decoder || !state.language.target)
    fail("the network ", state.graph.name, " is no encoder-decoder");
  const Vocabulary& vocabulary = *state.language.target;
  Translations result;
  Watch watch(context);
  for (Index first = 0; first < sources.count(); first += rows_at_once) {
    const Range rows{first, smaller(first + rows_at_once, sources.count())};
    for (Ids& ids : translate_rows(state, sources, rows, options, context, progress)) {
      Ids expected;
      if (!targets.empty()) vocabulary.encode(targets.at(result.texts.size()), expected, watch);
      if (has_ended(ids)) {
        ids.pop_back();
      } else {
        ++result.unfinished;
      }
      if (!ids.empty() && ids == expected) ++result.matches;
      Detokenizer detokenizer(vocabulary);
      std::string& text = result.texts.emplace_back();
      for (const std::int32_t id : ids) text += detokenizer.next(id);
    }
  }
  return result;
}

Array predict_text(const State& state, std::string_view text, const Context& context) {
  if (text_task(state) == TextTask::encoder_decoder)
    fail("an encoder-decoder needs a target to predict from; use generate");
  const Ids ids = read_tokens(state, text, context);
  Array result = predict(state, one_sample({fitted(state, ids)}), context);
  const Index width = result.shape[-1];
  const Index rows = smaller(std::ssize(ids), std::ssize(result.values) / width);
  result.shape = text_task(state) == TextTask::whole ? Dims{width} : Dims{rows, width};
  result.values.resize(rows * width);
  return result;
}

std::string generate(const State& state, std::string_view text, const GenerateOptions& options, const Context& context,
                     const std::function<void(const std::string&)>& on_text) {
  std::optional<Detokenizer> detokenizer;
  if (state.language.target) detokenizer.emplace(*state.language.target);
  if (detokenizer && text_task(state) == TextTask::causal) {  // The prompt may end within a number or a quotation.
    for (const std::int32_t id : read_tokens(state, text, context)) detokenizer->next(id);
  }
  std::string result;
  generate_ids(state, text, options, context, [&](std::int32_t id) {
    const std::string piece = detokenizer ? detokenizer->next(id) : concatenate(' ', id);
    result += piece;
    if (on_text) on_text(piece);
  });
  return result;
}

Samples sample_of_text(const State& state, std::string_view text, const Context& context) {
  const Ids given = read_tokens(state, text, context);
  Ids ids = fitted(state, given);
  if (text_task(state) == TextTask::causal) ids.resize(std::min(ids.size(), given.size()));
  if (text_task(state) != TextTask::encoder_decoder) return one_sample({ids});
  Ids target{Vocabulary::start};
  const GenerateOptions options{.max_tokens = smaller(longest(state, 1) - 1, GenerateOptions().max_tokens)};
  generate_ids(state, text, options, context, [&](std::int32_t id) { target.push_back(id); });
  return one_sample({ids, target});
}

}  // namespace headwise::runtime
