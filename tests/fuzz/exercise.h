// What the fuzzers do with a model that has been read.
#pragma once

#include <cstdlib>

#include "headwise/error.h"
#include "models/runtime/graph_json.h"
#include "models/runtime/inference.h"
#include "models/runtime/trainer.h"

namespace headwise::runtime {

inline bool is_small(const Graph& graph) {
  Index values = graph.parameter_count();
  for (const Node& node : graph.nodes) values += 20 * language::element_count(node.shape) + 500;
  return values < 200'000;
}

/// Its graph must come back from its JSON, and it must train and predict.
inline void exercise(State& state) {
  if (graph_from_json(to_json(state.graph)).parameter_count() != state.graph.parameter_count()) std::abort();
  static constexpr float zero = 0;
  const auto zeros = [&](const Node& node, bool is_sequence, bool drops_last_axis) {
    Dims shape{3};
    for (const Index size : node.shape) shape.push_back(size == language::free_length ? 1 : size);
    if (drops_last_axis) shape[-1] = 1;
    if (is_sequence && !state.graph.batch_first) std::swap(shape[0], shape[1]);
    Dims strides;
    while (strides.rank() < shape.rank()) strides.push_back(0);
    return TensorView(&zero, shape, strides);
  };
  Data data;
  for (const InputRole& input : state.analysis.inputs) {
    data[state.graph.nodes[input.node].name] = zeros(state.graph.nodes[input.node], input.is_sequence, false);
  }
  const Context context{.threads = 1};
  (void)predict(state, {state, data, Labels::ignored}, context);
  data["y"] = zeros(state.graph.nodes.back(), state.analysis.nodes.back().stream.has_value(),
                    state.graph.training.loss == layers::Loss::sparse_categorical_crossentropy);
  try {
    train(state, {data}, {.epochs = 1}, context);
  } catch (const InvalidArgument&) {
    return;  // It has no weights, or the zeros are all padding.
  } catch (const std::runtime_error&) {
    return;  // It diverged.
  }
}

}  // namespace headwise::runtime
