// A pass's memory, its data and the order of its work. The layers are in pass_forward.cpp and pass_backward.cpp.
#include "models/runtime/pass.h"

#include <algorithm>

namespace headwise::runtime {

Workload::Workload(const State& model, const Samples& data, const Context& context) : state(model), samples(data) {
  Watch watch(context);
  for (NodeId id = 0; id < state.graph.nodes.size(); ++id) {
    const Node& node = state.graph.nodes[id];
    const auto* positions = operation_of<op::Positions>(node);
    const auto* attention = operation_of<op::Attention>(node);
    if ((positions == nullptr || positions->learned) && (attention == nullptr || !attention->rope)) continue;
    const Index length = larger(rows_of(state, samples, id), rows_of(state, samples, node.inputs.back()));
    const Index width = attention != nullptr ? attention->key_dim : node.shape.back();
    check_memory(8 * static_cast<double>(length) * static_cast<double>(width), "a sequence of this length");
    sinusoids_of_[id] = &sinusoids_.try_emplace({length, width}, length, width, watch).first->second;
  }
}

Pass::Pass(const Workload& workload, Mode mode, Capacity capacity)
    : workload_(workload),
      graph_(workload.state.graph),
      analysis_(workload.state.analysis),
      mode_(mode),
      capacity_(capacity),
      values_(graph_.nodes.size()),
      gradients_(graph_.nodes.size()),
      saved_(graph_.nodes.size()) {
  for (const Column& column : workload.samples.inputs) {
    const Index size = column.numbers == nullptr ? max_positions(streams_.size()) : 0;
    streams_.push_back({column.length, std::vector<std::int32_t>(size), std::make_unique<bool[]>(size), column.length});
  }
  if (mode >= Mode::score && workload.samples.labels.numbers == nullptr) classes_.resize(max_rows(analysis_.scored));
  // A run on no samples acquires every matrix that a real one will.
  const Context context{.threads = 1};
  Team team(context);
  forward({}, team);
  if (mode >= Mode::score) score(0, team);
  if (mode == Mode::differentiate) backward(nullptr, team);
}

/// Copies an input's ids for this micro-batch, chooses their length, and marks those that are not padding.
void Pass::load_tokens(std::size_t input) {
  const Column& column = workload_.samples.inputs[input];
  const bool is_output = analysis_.nodes[graph_.output].stream == input;
  Stream& stream = streams_[input];
  const Index first = micro_batch_.cached;
  stream.length = (is_output ? micro_batch_.output_length.value_or(column.length) : column.length) - first;
  if (trims(workload_.state, input, mode_)) {
    stream.length = 1;
    for (const Index sample : micro_batch_.samples)
      stream.length = larger(stream.length, std::ssize(column.ids_of(sample)));
  }
  stream.spacing = mode_ == Mode::generate && is_output ? column.length : stream.length;
  for (Index index = 0; index < count(); ++index) {
    std::int32_t* ids = stream.ids.data() + index * stream.length;
    std::transform(ids, column.copy_ids(micro_batch_.samples[index], {first, first + stream.length}, ids),
                   stream.present.get() + index * stream.spacing + first, [](std::int32_t id) { return id != 0; });
  }
}

void Pass::load_numbers(const Column& column, const Matrix& destination) {
  layers::for_each_block(destination, 2 * layers::light_cost, *team_, [&](Range rows) {
    const Index per_sample = destination.rows / count();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* sample = column.numbers + micro_batch_.samples[row / per_sample] * column.size;
      std::copy_n(sample + row % per_sample * destination.columns, destination.columns, destination.row(row));
    }
  });
}

void Pass::compute(NodeId id, const op::Input& input) {
  const auto index = std::ranges::find(analysis_.inputs, id, &InputRole::node) - analysis_.inputs.begin();
  if (input.tokens) {
    load_tokens(index);
  } else {
    load_numbers(workload_.samples.inputs[index], values_[id] = acquire(id));
  }
}

void Pass::forward(const MicroBatch& micro_batch, Team& team) {
  micro_batch_ = micro_batch;
  team_ = &team;
  std::ranges::fill(values_, PooledMatrix());
  std::ranges::fill(gradients_, PooledMatrix());
  if (micro_batch.cached == 0) std::ranges::fill(saved_, Saved());
  const NodeId last = mode_ <= Mode::predict ? graph_.output : analysis_.scored;
  for (NodeId id = 0; id <= last; ++id) {
    const Node& node = graph_.nodes[id];
    if (micro_batch.cached > 0 && !is_on_output_stream(id)) continue;  // An encoder, whose keys and values are kept.
    if (id == 0 || !analysis_.nodes[id - 1].computes_next) {
      std::visit([&](const auto& operation) { compute(id, operation); }, node.operation);
    }
    if (mode_ == Mode::differentiate) continue;
    saved_[id] = mode_ == Mode::generate ? Saved{{}, saved_[id].k, saved_[id].v, {}, {}} : Saved{};
    for (const NodeId input : node.inputs) {
      if (analysis_.nodes[input].last_reader == id) values_[input] = {};
    }
  }
}

layers::LossTotals Pass::score(float weight, Team& team, const float* class_weights) {
  team_ = &team;
  const NodeId id = analysis_.scored;
  const Column& labels = workload_.samples.labels;
  PooledMatrix targets;
  if (labels.numbers != nullptr) {
    load_numbers(labels, targets = acquire(id));
  } else {
    std::int32_t* next = classes_.data();
    for (const Index sample : micro_batch_.samples)
      next = labels.copy_ids(sample, {0, values_[id].rows / count()}, next);
  }
  gradients_[id] = acquire(id);
  return layers::score(
      {graph_.training.loss, analysis_.from_logits, values_[id], classes_.data(), targets, present(id), class_weights},
      weight, gradients_[id], acquire(id, 2), team);
}

void Pass::backward(const GradientSink* sink, Team& team) {
  sink_ = sink;
  team_ = &team;
  for (NodeId id = analysis_.scored; id > 0; --id) {
    if (gradients_[id] && analysis_.nodes[id].needs_gradient) {
      std::visit([&](const auto& operation) { differentiate(id, operation); }, graph_.nodes[id].operation);
    }
    values_[id] = gradients_[id] = {};
    saved_[id] = {};
  }
}

Index Pass::max_positions(std::size_t input) const {
  return smaller(capacity_.positions, capacity_.samples * workload_.samples.inputs[input].length);
}

Index Pass::max_rows(NodeId id) const {
  const NodeRole& role = analysis_.nodes[id];
  return role.rows * (role.stream ? max_positions(*role.stream) : capacity_.samples);
}

PooledMatrix Pass::acquire(NodeId id, std::optional<Index> columns) {
  return pool_.acquire(count() * length_of(id) * analysis_.nodes[id].rows, max_rows(id),
                       columns.value_or(graph_.nodes[id].shape.back()));
}

const bool* Pass::present(NodeId id) const {
  const std::optional<NodeId> tokens = graph_.nodes[id].padding;
  return tokens ? stream_of(*tokens).present.get() : nullptr;
}

Dropout Pass::dropout_of(NodeId id, double rate) const {
  return Dropout::with_rate(micro_batch_.dropout_seed ? rate : 0, micro_batch_.dropout_seed.value_or(0) + id);
}

Options Pass::attention_options(NodeId id, const op::Attention& layer) const {
  Options options{.causal = layer.causal, .offset = micro_batch_.cached};
  const NodeId keys = graph_.nodes[id].inputs.back();
  if (present(keys) != nullptr) {
    options.mask = TensorView(present(keys), {count(), 1, 1, first_position(keys) + length_of(keys)});
    options.mask->strides[0] = spacing_of(keys);
  }
  if (layer.window) options.window = {*layer.window - 1, *layer.window - 1};
  if (micro_batch_.dropout_seed) {
    options.dropout = layer.dropout;
    options.seed = *micro_batch_.dropout_seed + id;
  }
  return options;
}

MutableTensorView Pass::by_heads(const Matrix& matrix, NodeId id, Index heads) const {
  const Index size = matrix.columns / heads;
  return {
      matrix.data, {count(), heads, length_of(id), size}, {length_of(id) * matrix.stride(), size, matrix.stride(), 1}};
}

}  // namespace headwise::runtime
