// What can be chosen about an activation, pooling, a loss and an optimizer.
#pragma once

#include <cstdint>
#include <optional>

#include "engine/core/integer.h"

namespace headwise::layers {

/// gelu is the exact form, with the error function. softmax runs over the last axis.
enum class Activation : std::uint8_t { linear, relu, gelu, tanh, sigmoid, swish, softmax };

enum class Pooling : std::uint8_t { average, max };

enum class Loss : std::uint8_t {
  sparse_categorical_crossentropy,
  categorical_crossentropy,
  binary_crossentropy,
  mean_squared_error
};

struct Optimizer {
  enum class Kind : std::uint8_t { adam, adamw, sgd };
  struct Decay {
    Index steps;
    double rate;
    bool staircase;
  };

  Kind kind = Kind::adam;
  double learning_rate = 1e-3;
  std::optional<Decay> decay;
  double beta_1 = 0.9, beta_2 = 0.999, epsilon = 1e-8, weight_decay = 0, momentum = 0;
};

}  // namespace headwise::layers
