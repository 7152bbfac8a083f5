// Runs a graph on a few samples, forward and backward.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "headwise/attention.h"
#include "models/layers/loss.h"
#include "models/layers/sequence_ops.h"
#include "models/runtime/gradients.h"
#include "models/runtime/matrix_pool.h"
#include "models/runtime/samples.h"

namespace headwise::runtime {

using layers::Destination;
using layers::Matrix;

/// What all the passes over one set of samples share.
class Workload {
 public:
  Workload(const State& model, const Samples& data, const Context& context);

  /// For a node with sinusoidal or rotary positions.
  [[nodiscard]] const Matrix& sinusoids(NodeId node) const { return sinusoids_of_.at(node)->table(); }

  const State& state;
  const Samples& samples;

 private:
  std::map<std::pair<Index, Index>, layers::SinusoidTable> sinusoids_;
  std::map<NodeId, const layers::SinusoidTable*> sinusoids_of_;
};

/// What an attention layer read and computed, as [samples, heads, length, size]. Its own inputs count as one head.
struct AttentionTensors {
  TensorView x, context, q, k, v, heads;
};

/// Some samples of a batch.
struct MicroBatch {
  std::span<const Index> samples;
  /// Dropout is off without it.
  std::optional<std::uint64_t> dropout_seed = {};
  /// Of a causal model's output, only so many positions are computed.
  std::optional<Index> output_length = {};

  /// In Mode::generate: so many of those positions are as in the call before, and are left out of the output.
  Index cached = 0;
  /// Hooks that look inside each attention layer, in the forward and in the backward pass.
  std::function<void(NodeId, const AttentionTensors&)> on_attention = {};
  std::function<void(NodeId, const TensorView& heads, const TensorView& gradient)> on_heads_gradient = {};
};

/// Where the weights' gradients go.
struct GradientSink {
  BatchGradients& batch;
  Index accumulator;
  /// Whether the accumulator holds an earlier micro-batch's already.
  bool adds;
  /// The positions of the batch's earlier micro-batches.
  Index first_position;
};

/// Only the first two compute the output's trailing padding. To generate is to predict, and keep the keys and values.
enum class Mode : std::uint8_t { generate, predict, observe, score, differentiate };

/// Whether a pass leaves out the padding at the end of an input.
[[nodiscard]] inline bool trims(const State& state, std::size_t input, Mode mode) {
  const bool is_output = state.analysis.nodes[state.graph.output].stream == input;
  return state.analysis.inputs[input].hides_padding && (mode > Mode::predict || !is_output);
}

/// The most that a micro-batch has.
struct Capacity {
  Index samples = 1;
  /// Its samples times their longest length.
  Index positions = std::numeric_limits<Index>::max();
};

/// Holds all the memory for a micro-batch.
class Pass {
 public:
  Pass(const Workload& workload, Mode mode, Capacity capacity);

  [[nodiscard]] double bytes() const { return pool_.bytes(); }

  void forward(const MicroBatch& micro_batch, Team& team);
  /// For Mode::predict and Mode::generate.
  [[nodiscard]] const Matrix& output() const { return values_[graph_.output]; }
  /// Also prepares the gradient of `weight` times the summed loss.
  layers::LossTotals score(float weight, Team& team, const float* class_weights = nullptr);
  /// With no sink, only the hook sees the gradients.
  void backward(const GradientSink* sink, Team& team);

 private:
  /// One input, on the current micro-batch.
  struct Stream {
    Index length = 1;
    std::vector<std::int32_t> ids;
    std::unique_ptr<bool[]> present;
    /// The positions from one sample to the next in `present`, and in the keys and values.
    Index spacing = 1;
  };

  /// What a node keeps for its backward pass, beside its value.
  struct Saved {
    PooledMatrix q, k, v, heads, statistics;
  };

  void replace_heads(NodeId id, const MutableTensorView& heads) const;
  /// Puts the keys or values of the new positions after each sample's earlier ones.
  void append_to_cache(NodeId keys, const Matrix& added, PooledMatrix& cache);
  void load_tokens(std::size_t input);
  void load_numbers(const Column& column, const Matrix& destination);

  void compute(NodeId id, const op::Input& input);
  void compute(NodeId id, const op::Embedding& embedding);
  void compute(NodeId id, const op::Positions& positions);
  void compute(NodeId id, const op::Attention& layer);
  void compute(NodeId id, const op::LayerNorm& norm);
  void compute(NodeId id, const op::Dense& dense);
  void compute(NodeId id, Activation function);
  void compute(NodeId id, const op::Dropout& dropout);
  void compute(NodeId id, const op::Add& add);
  void compute(NodeId id, op::Pooling pooling);
  void compute(NodeId id, const op::Flatten& flatten);
  void normalize(NodeId id, const Matrix& first_term, const Matrix& second_term);

  void differentiate(NodeId /*id*/, const op::Input& /*input*/) {}
  void differentiate(NodeId id, const op::Embedding& embedding);
  void differentiate(NodeId id, const op::Positions& positions);
  void differentiate(NodeId id, const op::Attention& layer);
  void differentiate(NodeId id, const op::LayerNorm& norm);
  void differentiate(NodeId id, const op::Dense& dense);
  void differentiate(NodeId id, Activation function);
  void differentiate(NodeId id, const op::Dropout& dropout);
  void differentiate(NodeId id, const op::Add& add);
  void differentiate(NodeId id, op::Pooling pooling);
  void differentiate(NodeId id, const op::Flatten& flatten);

  /// The product with a node's `index`th matrix and its bias.
  [[nodiscard]] layers::DensePlan projection(NodeId id, std::size_t index, bool has_bias, const Matrix& x,
                                             const Matrix& y) const;
  void differentiate_projection(NodeId id, std::size_t index, bool has_bias, const Matrix& x, const Matrix& dy,
                                const Destination& dx);
  /// Where to put a term of a node's gradient. Absent if it needs none.
  Destination gradient_of(NodeId id);
  /// Gives a node the same gradient as another, without a copy if it can.
  void pass_gradient(NodeId from, NodeId to);
  [[nodiscard]] Destination weight_gradient(NodeId id, std::size_t index) const;

  [[nodiscard]] Options attention_options(NodeId id, const op::Attention& layer) const;
  /// `matrix` has the rows of node `id`, and the heads side by side.
  [[nodiscard]] MutableTensorView by_heads(const Matrix& matrix, NodeId id, Index heads) const;
  [[nodiscard]] Dropout dropout_of(NodeId id, double rate) const;

  /// A matrix with a node's rows, and its width unless another is given.
  [[nodiscard]] PooledMatrix acquire(NodeId id, std::optional<Index> columns = {});
  [[nodiscard]] Index max_positions(std::size_t input) const;
  [[nodiscard]] Index max_rows(NodeId id) const;
  [[nodiscard]] Index count() const { return std::ssize(micro_batch_.samples); }
  [[nodiscard]] const Stream& stream_of(NodeId id) const { return streams_[analysis_.nodes[id].stream.value_or(0)]; }
  [[nodiscard]] Index length_of(NodeId id) const { return analysis_.nodes[id].stream ? stream_of(id).length : 1; }
  [[nodiscard]] bool is_on_output_stream(NodeId id) const {
    return analysis_.nodes[id].stream == analysis_.nodes[graph_.output].stream;
  }
  [[nodiscard]] Index spacing_of(NodeId id) const { return analysis_.nodes[id].stream ? stream_of(id).spacing : 1; }
  [[nodiscard]] Index first_position(NodeId id) const { return is_on_output_stream(id) ? micro_batch_.cached : 0; }
  [[nodiscard]] const bool* present(NodeId id) const;
  [[nodiscard]] NodeId input_of(NodeId id) const { return graph_.nodes[id].inputs[0]; }
  [[nodiscard]] Matrix weight(NodeId id, std::size_t index) const {
    return workload_.state.weight(graph_.nodes[id].weights[index]);
  }

  const Workload& workload_;
  const Graph& graph_;
  const GraphAnalysis& analysis_;
  Mode mode_;
  Capacity capacity_;
  MatrixPool pool_;
  std::vector<Stream> streams_;
  std::vector<PooledMatrix> values_, gradients_;
  std::vector<Saved> saved_;
  std::vector<std::int32_t> classes_;
  // Those of the call that is running.
  MicroBatch micro_batch_;
  Team* team_ = nullptr;
  const GradientSink* sink_ = nullptr;
};

}  // namespace headwise::runtime
