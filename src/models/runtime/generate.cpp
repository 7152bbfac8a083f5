#include "models/runtime/generate.h"

#include <algorithm>
#include <cmath>

#include "engine/core/fail.h"
#include "engine/layer/random.h"
#include "models/runtime/inference.h"
#include "models/runtime/text.h"

namespace headwise::runtime {
namespace {

/// What a causal model looks back over if nothing else limits it.
constexpr Index most_context = 1024;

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

/// Calls `visit(id, the id before)`. Once the window slides, every position in it has changed, so from then on each
/// token runs all of it again.
template <class Visit>
void generate_ids(const State& state, std::string_view text, const GenerateOptions& options, const Context& context,
                  const Visit& visit) {
  check_can_generate(state, options);
  const bool decodes = text_task(state) == TextTask::encoder_decoder;
  const std::optional<Vocabulary>& vocabulary = state.language.target;
  const Ids given = read_tokens(state, text, context);
  if (given.empty()) fail("the text has no tokens");
  Ids tokens = decodes ? Ids{Vocabulary::start} : given;
  const Index usual = !decodes && vocabulary ? state.language.length : most_context;
  const Index window = std::min({longest(state, decodes ? 1 : 0), usual, std::ssize(tokens) + options.max_tokens});
  Samples samples = one_sample(decodes ? std::vector{fitted(state, given), Ids(window)} : std::vector(1, Ids(window)));
  const Workload workload(state, samples, context);
  Pass pass(workload, Mode::generate, {});
  Team team(context);

  const Index classes =
      smaller(state.graph.nodes[state.graph.output].shape.back(), state.analysis.inputs.back().vocabulary);
  Range candidates{state.graph.nodes[state.graph.output].padding ? 1 : 0, classes};
  if (vocabulary) candidates = {decodes ? Vocabulary::end : vocabulary->reserved(), std::ssize(vocabulary->tokens())};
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
    visit(id, decodes && step == 0 ? Vocabulary::padding : tokens.back());
    tokens.push_back(id);
  }
}

}  // namespace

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
  const std::optional<Vocabulary>& vocabulary = state.language.target;
  std::string result;
  generate_ids(state, text, options, context, [&](std::int32_t id, std::int32_t previous) {
    const std::string piece = vocabulary ? vocabulary->decode({id}, previous) : concatenate(' ', id);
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
  generate_ids(state, text, options, context, [&](std::int32_t id, std::int32_t) { target.push_back(id); });
  return one_sample({ids, target});
}

}  // namespace headwise::runtime
