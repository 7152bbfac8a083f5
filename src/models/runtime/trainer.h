#pragma once

#include "models/runtime/samples.h"

namespace headwise::runtime {

struct TrainingData {
  Dataset training;
  /// In place of the options' own.
  std::optional<Dataset> validation = {};
  /// Of the training data's file, if it has one.
  std::string name = {};
};

/// If it fails before its first step, the model is as it was.
void train(State& state, const TrainingData& data, const TrainOptions& options, const Context& context);

/// The epoch, from 1, whose weights restore_best_weights has given the model.
[[nodiscard]] std::optional<Index> restored_epoch(const State& state);

/// Whether the last run has epochs left, and did not stop early.
[[nodiscard]] bool has_unfinished_run(const State& state);

/// The network's class_weight for each class, or nothing if it has none. A key is a label as the data spells it, in any
/// letter case, or else a class's index. Throws InvalidArgument if it is neither.
[[nodiscard]] std::vector<float> class_weights(const State& state);

}  // namespace headwise::runtime
