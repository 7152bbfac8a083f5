#include "models/runtime/samples.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/core/element.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "models/store/checksum.h"

namespace headwise::runtime {
namespace {

using language::free_length;
using language::Shape;

/// One of the caller's arrays, seen with its batch first.
class Given {
 public:
  Given(std::string_view name, const TensorView& view, bool length_first, Watch& watch)
      : name_(name), given_(view), length_first_(length_first), watch_(watch) {
    check_view(name, view);
    view_ = length_first && view.shape.rank() > 1 ? transposed(view, 0, 1) : view;
  }

  [[nodiscard]] const Dims& shape() const { return view_.shape; }

  [[nodiscard]] bool fits(const Shape& wanted) const {
    const auto agree = [](Index size, Index given) { return size == given || (size == free_length && given > 0); };
    return shape().rank() == std::ssize(wanted) + 1 &&
           std::equal(wanted.begin(), wanted.end(), shape().begin() + 1, agree);
  }

  [[noreturn]] void refuse_shape(const Shape& wanted, std::string_view hint = {}) const {
    std::vector<std::string> sizes{"samples"};
    for (const Index size : wanted) sizes.push_back(size == free_length ? "length" : std::to_string(size));
    if (length_first_) std::swap(sizes[0], sizes[1]);
    fail(name_, " has shape ", given_.shape, "; expected [", listed(sizes), "]", hint);
  }

  /// Ids under a zero of `padding` are never used, and may be anything.
  [[nodiscard]] std::vector<std::int32_t> ids(Index limit, std::string_view meaning,
                                              const Column* padding = nullptr) const {
    std::vector<std::int32_t> result(checked_count());
    std::span<const std::int32_t> tokens;
    for_each([&](Index index, double value) {
      if (padding != nullptr) {
        if (index % padding->size == 0) tokens = padding->ids_of(index / padding->size);
        if (index % padding->size >= std::ssize(tokens) || tokens[index % padding->size] == 0) return;
      }
      const bool valid = value >= 0 && value < static_cast<double>(limit) && value == std::floor(value);
      if (!valid) fail(place(index), " is ", spelled(value), "; expected ", meaning, " from 0 to ", limit - 1);
      result[index] = static_cast<std::int32_t>(value);
    });
    return result;
  }

  void read_numbers(Column& column, bool probabilities) const {
    const double high = probabilities ? 1 : std::numeric_limits<float>::max();
    const double low = probabilities ? 0 : -high;
    const bool in_place = view_.dtype == DType::float32 && view_.strides == contiguous_strides(shape());
    if (!in_place) column.converted.resize(checked_count());
    column.numbers = in_place ? static_cast<const float*>(view_.data) : column.converted.data();
    for_each([&](Index index, double value) {
      const bool valid = value >= low && value <= high;
      if (!valid) {
        fail(place(index), " is ", spelled(value), "; expected ",
             probabilities ? "a probability from 0 to 1" : "a finite number that float32 can hold");
      }
      if (!in_place) column.converted[index] = static_cast<float>(value);
    });
  }

 private:
  static std::string spelled(double value) { return std::isnan(value) ? "NaN" : concatenate(value); }

  [[nodiscard]] Index checked_count() const {
    check_memory(4 * static_cast<double>(element_count(shape())), name_);
    return element_count(shape());
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    const Index width = shape()[-1];
    const Index step = view_.strides[-1] * size_of(view_.dtype);
    const Index count = element_count(shape());
    for (Index first = 0; first < count; first += width) {
      const std::byte* row = slice_address(view_, shape().rank() - 1, first / width);
      for (Index column = 0; column < width; ++column, row += step) {
        visit(first + column, view_.dtype == DType::float32 ? read<float>(row) : read_number(row, view_.dtype));
      }
      watch_.advance(width);
    }
  }

  /// As the caller would index it.
  [[nodiscard]] std::string place(Index index) const {
    Dims indices = shape();
    for (int axis = shape().rank() - 1; axis >= 0; index /= shape()[axis--]) indices[axis] = index % shape()[axis];
    if (length_first_) std::swap(indices[0], indices[1]);
    return concatenate(name_, indices);
  }

  std::string_view name_;
  TensorView given_, view_;
  bool length_first_;
  Watch& watch_;
};

Given find_array(const Data& data, std::string_view name, bool or_x, bool length_first, std::string_view role,
                 Watch& watch) {
  auto found = data.find(name);
  if (found == data.end() && or_x) found = data.find("x");
  if (found != data.end()) return {found->first, found->second, length_first, watch};
  const std::string names = listed(data, &Data::value_type::first);
  fail("the data has no array ", name, ", which holds ", role, "; it has ", names.empty() ? "none" : names);
}

Column read_input(const InputRole& input, const Node& node, const Given& given) {
  if (!given.fits(node.shape)) given.refuse_shape(node.shape);
  Column column;
  if (input.is_sequence) column.length = given.shape()[1];
  for (int axis = 1; axis < given.shape().rank(); ++axis) column.size *= given.shape()[axis];
  if (column.length > input.max_length) {
    fail(node.name, " has length ", column.length, ", which is more than the max_len of its positions, ",
         input.max_length);
  }
  if (input.vocabulary > 0) {
    column.ids = given.ids(input.vocabulary, "a token id");
  } else {
    given.read_numbers(column, false);
  }
  return column;
}

std::string labels_hint(const Given& given, const Shape& output, layers::Loss loss) {
  const Shape classes(output.begin(), output.end() - 1);
  if (loss == layers::Loss::sparse_categorical_crossentropy && given.fits(output)) {
    return ": a class for each prediction. One-hot labels need the loss categorical_crossentropy";
  }
  if (output.size() > 1 && (given.fits({}) || given.fits({1}) || given.fits({output.back()}))) {
    return ". The network predicts at each position, but there is one label for each sequence: put "
           "GlobalAveragePooling1D() before the Output";
  }
  if (loss != layers::Loss::mean_squared_error && given.fits(classes)) {
    return ": one-hot rows. Class numbers need the loss sparse_categorical_crossentropy";
  }
  return {};
}

Column read_labels(const State& state, const Samples& samples, const Given& given) {
  const Dims whole = output_shape(state, samples);
  const Shape output(whole.begin() + 1, whole.end());
  const layers::Loss loss = state.graph.training.loss;
  const bool sparse = loss == layers::Loss::sparse_categorical_crossentropy;
  const Shape without_last(output.begin(), output.end() - 1);
  Shape wanted = output;
  if (sparse) wanted.back() = 1;
  if (!given.fits(wanted) && (wanted.back() != 1 || !given.fits(without_last))) {
    given.refuse_shape(sparse ? without_last : wanted, labels_hint(given, output, loss));
  }
  Column column;
  column.size = language::element_count(wanted);
  if (sparse) {
    column.ids = given.ids(output.back(), "a class", output_padding(state, samples));
  } else {
    given.read_numbers(column, loss != layers::Loss::mean_squared_error);
  }
  return column;
}

}  // namespace

std::span<const std::int32_t> Column::ids_of(Index sample) const {
  const std::int32_t* first = ids.data() + (starts.empty() ? sample * size : starts[sample]);
  const std::int32_t* end = starts.empty() ? first + size : ids.data() + starts[sample + 1];
  while (end > first && end[-1] == 0) --end;
  return {first, end};
}

std::int32_t* Column::copy_ids(Index sample, Range positions, std::int32_t* destination) const {
  const std::span<const std::int32_t> own = ids_of(sample);
  for (Index at = positions.begin; at < positions.end; ++at) *destination++ = at < std::ssize(own) ? own[at] : 0;
  return destination;
}

Samples::Samples(const State& state, const Dataset& data, Labels wanted, const Context& context) {
  const Graph& graph = state.graph;
  Watch watch(context);
  const auto name_of = [&](std::size_t input) { return graph.nodes[state.analysis.inputs[input].node].name; };
  const auto check_count = [&](std::string_view name, Index own) {
    if (inputs.empty()) count = own;
    if (own != count) fail(name, " has ", own, " samples, but ", name_of(0), " has ", count);
  };
  for (const InputRole& input : state.analysis.inputs) {
    const Node& node = graph.nodes[input.node];
    if (const auto text = data.texts.find(node.name); text != data.texts.end()) {
      check_count(node.name, text->second->count());
      inputs.push_back(*text->second);
      continue;
    }
    const bool x_is_free = std::ranges::none_of(graph.nodes, [](const Node& other) { return other.name == "x"; });
    const Given given =
        find_array(data.arrays, node.name, inputs.empty() && x_is_free, input.is_sequence && !graph.batch_first,
                   inputs.empty() ? "the input" : "the sequence that the network attends to or decodes", watch);
    Column column = read_input(input, node, given);
    check_count(node.name, given.shape()[0]);
    inputs.push_back(std::move(column));
  }
  for (const auto& [first, second] : state.analysis.equal_lengths) {
    if (inputs[first].length == inputs[second].length) continue;
    fail("the network adds ", name_of(first), " to ", name_of(second), ", but their lengths are ", inputs[first].length,
         " and ", inputs[second].length);
  }
  if (wanted == Labels::ignored) return;
  if (count == 0) fail("the data has no samples");
  if (const auto text = data.texts.find("y"); text != data.texts.end()) {
    if (graph.training.loss != layers::Loss::sparse_categorical_crossentropy)
      fail("predicting text or tags needs the loss sparse_categorical_crossentropy");
    check_count("y", text->second->count());
    labels = *text->second;
    return;
  }
  const bool length_first = state.analysis.nodes[graph.output].stream && !graph.batch_first;
  const Given given = find_array(data.arrays, "y", false, length_first, "the labels", watch);
  if (given.shape().rank() > 0) check_count("y", given.shape()[0]);
  labels = read_labels(state, *this, given);
}

std::string Samples::checksum(const Context& context) const {
  Watch watch(context);
  store::Checksum sum;
  const auto add = [&](const Column& column) {
    for (Index sample = 0; sample < count; ++sample) {
      const std::span<const std::byte> bytes =
          column.numbers == nullptr ? std::as_bytes(column.ids_of(sample))
                                    : std::as_bytes(std::span(column.numbers + sample * column.size, column.size));
      sum.add(bytes.data(), bytes.size());
      watch.advance(std::ssize(bytes));
    }
  };
  std::ranges::for_each(inputs, add);
  add(labels);
  return sum.text();
}

Index rows_of(const State& state, const Samples& samples, NodeId node) {
  const NodeRole& role = state.analysis.nodes[node];
  return role.rows * (role.stream ? samples.inputs[*role.stream].length : 1);
}

Dims output_shape(const State& state, const Samples& samples) {
  Dims shape{samples.count};
  for (const Index size : state.graph.nodes[state.graph.output].shape) shape.push_back(size);
  if (const auto stream = state.analysis.nodes[state.graph.output].stream) shape[1] = samples.inputs[*stream].length;
  return shape;
}

const Column* output_padding(const State& state, const Samples& samples) {
  const std::optional<NodeId> tokens = state.graph.nodes[state.graph.output].padding;
  return tokens ? &samples.inputs[state.analysis.nodes[*tokens].stream.value_or(0)] : nullptr;
}

}  // namespace headwise::runtime
