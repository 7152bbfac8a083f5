// A pass's memory, its data and the order of its work. The layers are in pass_forward.cpp and pass_backward.cpp.
#include "model/pass.h"

#include <algorithm>

namespace headwise::model {

Setting::Setting(const State& model, const Samples& data) : state(model), samples(data) {
  for (NodeId id = 0; id < state.graph.nodes.size(); ++id) {
    const Node& node = state.graph.nodes[id];
    const auto* positions = operation_of<op::Positions>(node);
    const auto* attention = operation_of<op::Attention>(node);
    if ((positions == nullptr || positions->learned) && (attention == nullptr || !attention->rope)) continue;
    const Index length = larger(rows_of(state, samples, id), rows_of(state, samples, node.inputs.back()));
    const Index width = attention != nullptr ? attention->key_dim : node.shape.back();
    check_memory(8 * static_cast<double>(length) * static_cast<double>(width), "a sequence of this length");
    sinusoids_of_[id] = &sinusoids_.try_emplace({length, width}, length, width).first->second;
  }
}

Pass::Pass(const Setting& setting, Purpose purpose, Index capacity)
    : setting_(setting),
      graph_(setting.state.graph),
      anatomy_(setting.state.anatomy),
      purpose_(purpose),
      capacity_(capacity),
      values_(graph_.nodes.size()),
      gradients_(graph_.nodes.size()),
      kept_(graph_.nodes.size()) {
  for (const Column& column : setting.samples.inputs) {
    const Index size = column.numbers == nullptr ? capacity * column.length : 0;
    streams_.push_back({column.length, std::vector<std::int32_t>(size), std::make_unique<bool[]>(size)});
  }
  if (!setting.samples.labels.ids.empty()) classes_.resize(capacity * setting.samples.labels.size);
  // A run on no samples takes every loan that a real one will.
  const Context context{.threads = 1};
  Team team(context);
  forward({}, team);
  if (purpose >= Purpose::score) score(0, team);
  if (purpose == Purpose::differentiate) backward(nullptr, team);
}

void Pass::load_tokens(std::size_t input) {
  const Column& column = setting_.samples.inputs[input];
  const bool is_output = anatomy_.nodes[graph_.output].stream == input;
  Stream& stream = streams_[input];
  stream.length = is_output ? part_.output_length.value_or(column.length) : column.length;
  if (anatomy_.inputs[input].hides_padding && (purpose_ != Purpose::predict || !is_output)) {
    const auto ends_in_padding = [&](Index sample) { return column.ids_of(sample)[stream.length - 1] == 0; };
    while (stream.length > 1 && count() > 0 && std::ranges::all_of(part_.samples, ends_in_padding)) --stream.length;
  }
  std::int32_t* ids = stream.ids.data();
  for (const Index sample : part_.samples) ids = std::copy_n(column.ids_of(sample), stream.length, ids);
  std::transform(stream.ids.data(), ids, stream.present.get(), [](std::int32_t id) { return id != 0; });
}

void Pass::load_numbers(const Column& column, const Matrix& destination) {
  nn::for_each_block(destination, 2 * nn::light_cost, *team_, [&](Range rows) {
    const Index per_sample = destination.rows / count();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* sample = column.numbers + part_.samples[row / per_sample] * column.size;
      std::copy_n(sample + row % per_sample * destination.columns, destination.columns, destination.row(row));
    }
  });
}

void Pass::compute(NodeId id, const op::Input& input) {
  const auto index = std::ranges::find(anatomy_.inputs, id, &InputRole::node) - anatomy_.inputs.begin();
  if (input.tokens) {
    load_tokens(index);
  } else {
    load_numbers(setting_.samples.inputs[index], values_[id] = lend(id));
  }
}

void Pass::forward(const Part& part, Team& team) {
  part_ = part;
  team_ = &team;
  std::ranges::fill(values_, Loan());
  std::ranges::fill(gradients_, Loan());
  std::ranges::fill(kept_, Kept());
  const NodeId last = purpose_ == Purpose::predict ? graph_.output : anatomy_.scored;
  for (NodeId id = 0; id <= last; ++id) {
    const Node& node = graph_.nodes[id];
    if (id == 0 || !anatomy_.nodes[id - 1].computes_next) {
      std::visit([&](const auto& operation) { compute(id, operation); }, node.operation);
    }
    if (purpose_ == Purpose::differentiate) continue;
    kept_[id] = {};
    for (const NodeId input : node.inputs) {
      if (anatomy_.nodes[input].last_reader == id) values_[input] = {};
    }
  }
}

nn::Tally Pass::score(float weight, Team& team) {
  team_ = &team;
  const NodeId id = anatomy_.scored;
  const Column& labels = setting_.samples.labels;
  Loan targets;
  if (labels.ids.empty()) {
    load_numbers(labels, targets = lend(id));
  } else {
    std::int32_t* next = classes_.data();
    for (const Index sample : part_.samples)
      next = std::copy_n(labels.ids_of(sample), values_[id].rows / count(), next);
  }
  gradients_[id] = lend(id);
  return nn::score({graph_.training.loss, anatomy_.from_logits, values_[id], classes_.data(), targets, present(id)},
                   weight, gradients_[id], lend(id, 2), team);
}

void Pass::backward(const GradientSink* sink, Team& team) {
  sink_ = sink;
  team_ = &team;
  for (NodeId id = anatomy_.scored; id > 0; --id) {
    if (gradients_[id] && anatomy_.nodes[id].needs_gradient) {
      std::visit([&](const auto& operation) { differentiate(id, operation); }, graph_.nodes[id].operation);
    }
    values_[id] = gradients_[id] = {};
    kept_[id] = {};
  }
}

Loan Pass::lend(NodeId id, std::optional<Index> columns) {
  return pool_.lend(count() * length_of(id) * anatomy_.nodes[id].rows,
                    capacity_ * rows_of(setting_.state, setting_.samples, id),
                    columns.value_or(graph_.nodes[id].shape.back()));
}

const bool* Pass::present(NodeId id) const {
  const std::optional<NodeId> tokens = graph_.nodes[id].padding;
  return tokens ? stream_of(*tokens).present.get() : nullptr;
}

Dropout Pass::dropout_of(NodeId id, double rate) const {
  return Dropout::with_rate(part_.dropout_seed ? rate : 0, part_.dropout_seed.value_or(0) + id);
}

Options Pass::attention_options(NodeId id, const op::Attention& layer) const {
  Options options{.causal = layer.causal, .offset = 0};
  const NodeId keys = graph_.nodes[id].inputs.back();
  if (present(keys) != nullptr) options.mask = TensorView(present(keys), {count(), 1, 1, length_of(keys)});
  if (layer.window) options.window = {*layer.window - 1, *layer.window - 1};
  if (part_.dropout_seed) {
    options.dropout = layer.dropout;
    options.seed = *part_.dropout_seed + id;
  }
  return options;
}

MutableTensorView Pass::by_heads(const Matrix& matrix, NodeId id, Index heads) const {
  const Index size = matrix.columns / heads;
  return {
      matrix.data, {count(), heads, length_of(id), size}, {length_of(id) * matrix.stride(), size, matrix.stride(), 1}};
}

}  // namespace headwise::model
