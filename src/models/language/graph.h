// A checked network: primitive operations in the order that they run. It no longer refers to its source.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/core/integer.h"
#include "models/layers/settings.h"

namespace headwise::language {

/// Without the batch. Only a first axis can have a free length.
using Shape = std::vector<Index>;
inline constexpr Index free_length = -1;

/// As the language writes it: (None, 64).
[[nodiscard]] std::string to_string(const Shape& shape);

/// A free length counts as 1. It saturates far above every limit.
[[nodiscard]] Index element_count(const Shape& shape);

using NodeId = std::size_t;
using layers::Activation;

// clang-format off
namespace op {

struct Input { bool tokens = false; };
struct Embedding { Index vocabulary; };
struct Positions { Index max_length; bool learned; };
/// A second input is the context. `window` keeps keys less than that far from the query.
struct Attention { Index heads, kv_heads, key_dim, value_dim; double dropout = 0; bool use_bias = true, causal = false, rope = false;
                   std::optional<Index> window = {}; };
struct LayerNorm { double epsilon; };
struct Dense { bool use_bias; };
using layers::Activation;
struct Dropout { double rate; };
struct Add {};
using layers::Pooling;
struct Flatten {};

}  // namespace op
// clang-format on

using Operation = std::variant<op::Input, op::Embedding, op::Positions, op::Attention, op::LayerNorm, op::Dense,
                               op::Activation, op::Dropout, op::Add, op::Pooling, op::Flatten>;

struct Weight {
  std::string name;
  /// A matrix is [inputs, outputs].
  Shape shape;
};

struct Node {
  std::string name;
  Operation operation;
  std::vector<NodeId> inputs;
  Shape shape;
  /// Indices of the graph's weights. A decoder's target may share those of the source's embedding.
  std::vector<std::size_t> weights = {};
  /// The token input whose zeros mark this sequence's padding.
  std::optional<NodeId> padding = {};
  /// The index of the layer that it is part of.
  std::size_t layer = 0;
  /// Which of that layer's transformer blocks it is part of, from 0.
  std::optional<Index> block = {};

  /// Whether its operation is one of these.
  template <class... Kinds>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Kinds>(operation) || ...);
  }

  [[nodiscard]] bool applies(Activation function) const {
    return is<Activation>() && std::get<Activation>(operation) == function;
  }
};

/// A layer as the user wrote it, or an input.
struct Layer {
  std::string name;
  std::string type;
  /// The names of the layers that it reads.
  std::vector<std::string> inputs;
  NodeId output = 0;
  Index parameters = 0;
};

using layers::Loss;
using layers::Optimizer;

struct Training {
  Loss loss = Loss::mean_squared_error;
  Optimizer optimizer;
  Index epochs = 10;
  Index batch_size = 32;
  double validation_split = 0;
  std::optional<double> gradient_clip;
  /// The epochs without improvement to put up with.
  std::optional<Index> early_stopping;
  bool restore_best_weights = false;
  /// By a class's name or number. Only training can tell which, since the data names the classes.
  std::map<std::string, double> class_weight;
};

struct Graph {
  std::string name;
  /// Each comes after its inputs. The first is the main input.
  std::vector<Node> nodes;
  NodeId output = 0;
  std::vector<Weight> weights;
  std::vector<Layer> layers;
  /// False if the sequences at the model's edge are [length, batch, ...].
  bool batch_first = true;
  Training training;

  [[nodiscard]] Index parameter_count() const;
  /// Whether the output comes from a softmax or a sigmoid, through nothing but dropout, pooling and flattening.
  [[nodiscard]] bool gives_probabilities() const;
};

/// Works out names, shapes, weights and layers again from a graph's operations and wiring, with every check that a
/// source file gets. So it validates a graph from a file, and follows a change of sizes. Throws InvalidArgument.
///
/// It reads each node's operation, inputs, layer and padding; an input's name and shape; a dense layer's and an
/// embedding's width; which nodes begin with the same weight; and the layers' types.
[[nodiscard]] Graph rebuilt(const Graph& outline);

}  // namespace headwise::language
