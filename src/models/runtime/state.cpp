#include "models/runtime/state.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"
#include "engine/layer/random.h"
#include "models/language/names.h"
#include "models/language/network.h"
#include "models/store/utf8.h"

namespace headwise::runtime {
namespace {

/// Glorot's uniform for matrices. Tables start smaller than sinusoidal positions, so that those stand out at first.
void draw_weights(State& state, const Context& context) {
  Watch watch(context);
  for (std::size_t index = 0; index < state.graph.weights.size(); ++index) {
    const auto& [name, shape] = state.graph.weights[index];
    const layers::Matrix weight = state.weight(index);
    if (name.ends_with(".scale")) std::fill_n(weight.data, weight.columns, 1.0F);
    if (shape.size() == 1) continue;
    // A stream for each name, so that networks that differ in one layer start alike in the others.
    std::uint64_t seed = mix_bits(state.seed);
    for (const char letter : name) seed = mix_bits(seed + static_cast<unsigned char>(letter));
    Random random(seed);
    const MutableTensorView matrix = state.layout.view(state.weights.data(), index);
    fill_uniform(matrix, state.layout.is_table(index) ? 0.5 : glorot_limit(matrix.shape), random, watch);
  }
}

void copy(const MutableTensorView& destination, const TensorView& source, const Context& context) {
  Team team(context);
  cpu::copy_to(destination, source, team);
}

}  // namespace

State::State(Graph checked) : graph(std::move(checked)), analysis(graph), layout(graph) {
  check_memory(static_cast<double>(layout.size()) * sizeof(float), "the network " + graph.name);
  weights = Buffer<float>::zeros(layout.size());
}

State parse_model(const std::string& file_name, std::string_view source, const ModelOptions& options,
                  const Context& context) {
  language::Network network = language::read_network(file_name, source, options.network);
  State state(std::move(network.graph));
  state.seed = options.seed;
  state.source = as_utf8(source);
  state.messages = std::move(network.remarks);
  if (state.source != source) {
    state.messages.push_back(concatenate(file_name,
                                         ": warning: a comment is not UTF-8, so the model's copy of the source ",
                                         "lacks some of its letters; save the file as UTF-8 to keep them"));
  }
  draw_weights(state, context);
  return state;
}

std::size_t find_weight(const State& state, std::string_view name) {
  const std::vector<language::Weight>& weights = state.graph.weights;
  const auto found = std::ranges::find(weights, name, &language::Weight::name);
  if (found != weights.end()) return found - weights.begin();
  const language::Names names = language::names_of(weights, &language::Weight::name);
  fail("the model has no weight ", name, language::suggestion(name, names));
}

Array to_array(const TensorView& view, const Context& context) {
  Array array{view.shape, std::vector<float>(element_count(view.shape))};
  copy({array.values.data(), array.shape}, view, context);
  return array;
}

Array read_weight(const State& state, std::size_t index) {
  return to_array(state.layout.view(state.weights.data(), index));
}

void write_weights(State& state, const Data& weights, const Context& context) {
  std::unordered_map<std::string_view, std::size_t> indices;
  for (const language::Weight& weight : state.graph.weights) indices.emplace(weight.name, indices.size());
  std::vector<std::pair<MutableTensorView, Array>> checked;
  Watch watch(context);
  for (const auto& [name, values] : weights) {
    const auto known = indices.find(name);
    const MutableTensorView weight =
        state.layout.view(state.weights.data(), known != indices.end() ? known->second : find_weight(state, name));
    check_floating(name, values);
    check_shape(name, values, weight.shape);
    for (const float value : checked.emplace_back(weight, to_array(values, context)).second.values) {
      if (!std::isfinite(value)) fail(name, " holds NaN or an infinity; expected finite numbers");
      watch.advance(0);
    }
  }
  for (const auto& [weight, array] : checked) copy(weight, {array.values.data(), array.shape}, {});
  // Otherwise resuming would replace the new weights with the last epoch's.
  if (std::exchange(state.is_restored, false)) state.set_aside = {};
}

}  // namespace headwise::runtime
