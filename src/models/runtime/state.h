// All that a model is, and that its file holds.
#pragma once

#include "headwise/model.h"
#include "models/layers/optimizer.h"
#include "models/runtime/analysis.h"
#include "models/runtime/layout.h"
#include "models/runtime/memory.h"
#include "models/runtime/vocabulary.h"

namespace headwise::runtime {

/// What training on text or on a table adds.
struct Language {
  /// Of the first input, and of the output. They are the same unless a decoder has an embedding of its own.
  std::optional<Vocabulary> source, target;
  std::vector<std::string> classes;
  /// The length that the first input had, where the network leaves it free. 0 if unknown.
  Index length = 0;
  /// For each array, the names of the columns that it came from, in order.
  std::map<std::string, std::vector<std::string>> columns = {};
};

/// What a run was trained on.
struct RunData {
  /// Of its file, if it had one.
  std::string name;
  std::string checksum;
};

struct History {
  std::vector<Epoch> epochs;
  /// The epochs before the last run, and that run's goal.
  Index run_start = 0;
  Index run_end = 0;
  /// Model format 1 did not keep it.
  std::optional<RunData> run_data;
};

struct State {
  /// The weights start as zeros.
  explicit State(Graph checked);

  Graph graph;
  GraphAnalysis analysis;
  Layout layout;
  Buffer<float> weights;
  /// For restore_best_weights. During a run these are the best epoch's weights. When it ends they change places with
  /// `weights`, and `is_restored` is set, so that a run that is extended goes on from its last epoch.
  Buffer<float> set_aside;
  bool is_restored = false;
  layers::Moments moments;
  std::uint64_t seed = 0;
  std::string source;
  std::vector<std::string> messages;
  Language language;
  History history;
  bool is_training = false;
  /// For experiments, and never saved: by attention layer and sample, outputs as [heads, length, size] that take the
  /// place of the heads' own. NaN leaves a number as it is.
  std::map<std::pair<NodeId, Index>, Array> replaced_heads;

  [[nodiscard]] layers::Matrix weight(std::size_t index) const { return layout.matrix(weights.data(), index); }
};

/// Whether the output, under a cross-entropy, still needs its softmax or sigmoid.
[[nodiscard]] inline bool gives_logits(const State& state) {
  return state.analysis.from_logits && state.analysis.scored == state.graph.output;
}

/// A new model, with weights drawn from the seed.
[[nodiscard]] State parse_model(const std::string& file_name, std::string_view source, const ModelOptions& options,
                                const Context& context = {});

/// A float32 copy of any floating-point tensor.
[[nodiscard]] Array to_array(const TensorView& view, const Context& context = {});

[[nodiscard]] std::size_t find_weight(const State& state, std::string_view name);
[[nodiscard]] Array read_weight(const State& state, std::size_t index);
/// Writes all of them or, if one is wrong, none.
void write_weights(State& state, const Data& weights, const Context& context = {});

}  // namespace headwise::runtime
