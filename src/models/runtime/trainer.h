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

}  // namespace headwise::runtime
