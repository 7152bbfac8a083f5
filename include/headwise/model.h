// Networks in the .neural language: read, train, run, save. docs/models.md describes the data and the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headwise/context.h"
#include "headwise/tensor.h"

namespace headwise {

/// Arrays of any type and strides: each input by its name, the first also as "x", and the labels as "y".
using Data = std::map<std::string, TensorView, std::less<>>;

/// Contiguous numbers that own their memory.
struct Array {
  Dims shape;
  std::vector<float> values;
};

struct Metrics {
  double loss = 0;
  /// Absent for the mean squared error.
  std::optional<double> accuracy;
};

struct Epoch {
  /// The mean over the epoch's steps, with dropout on.
  Metrics training;
  std::optional<Metrics> validation;
};

/// A step that has just ended. Epochs count through the model's whole life, and steps through one epoch, from 1.
struct Step {
  std::int64_t epoch, epochs, step, steps;
  double loss;
};

struct ModelOptions {
  /// Which network, if the source has several.
  std::string network = {};
  /// Draws the weights, the order of the samples and the dropout. A saved model keeps its own.
  std::uint64_t seed = 0;
};

struct TrainOptions {
  /// How many more epochs. By default, the network's own number.
  std::optional<std::int64_t> epochs = {};
  /// Finishes the last run, and does not begin a new one. `epochs` then counts from that run's start. Other data than
  /// that run's throws InvalidArgument.
  bool resume = false;
  /// Takes the place of the network's validation_split.
  std::optional<Data> validation = {};
  /// The model is saved here after each epoch.
  std::optional<std::filesystem::path> checkpoint = {};
  bool shuffle = true;
  /// Called on the calling thread. They may run or save the model, but not train it.
  std::function<void(const Step&)> on_step = {};
  std::function<void(const Epoch&)> on_epoch = {};
};

struct GenerateOptions {
  /// Up to a million.
  std::int64_t max_tokens = 100;
  /// 0 always takes the likeliest token.
  double temperature = 0;
  std::uint64_t seed = 0;
};

namespace runtime {
struct State;
}

/// Bad source, data or files throw InvalidArgument, and the system's failures std::filesystem::filesystem_error.
/// Const functions may run on several threads at once.
class Model {
 public:
  [[nodiscard]] static Model parse(std::string_view source, const ModelOptions& options = {});
  /// Reads a saved model, or a .neural file.
  [[nodiscard]] static Model load(const std::filesystem::path& path, const ModelOptions& options = {});

  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  /// Replaces `path` atomically.
  void save(const std::filesystem::path& path) const;

  /// Throws std::runtime_error if the loss stops being finite, and leaves the weights of the step before.
  void train(const Data& data, const TrainOptions& options = {}, const Context& context = {});

  [[nodiscard]] Array predict(const Data& data, const Context& context = {}) const;
  [[nodiscard]] Metrics evaluate(const Data& data, const Context& context = {}) const;

  /// The output for one text, without a batch axis. A model with no vocabulary reads token ids.
  [[nodiscard]] Array predict_text(std::string_view text, const Context& context = {}) const;
  /// What a causal model adds to `text`, or what an encoder-decoder makes of it.
  [[nodiscard]] std::string generate(std::string_view text, const GenerateOptions& options = {},
                                     const Context& context = {}) const;

  /// The parser's warnings and notes.
  [[nodiscard]] const std::vector<std::string>& messages() const;
  [[nodiscard]] const std::vector<Epoch>& history() const;
  /// Empty unless it was trained on labels with names.
  [[nodiscard]] const std::vector<std::string>& classes() const;
  [[nodiscard]] std::int64_t parameter_count() const;

  [[nodiscard]] std::vector<std::string> weight_names() const;
  /// A matrix is [inputs, outputs].
  [[nodiscard]] Array weight(std::string_view name) const;
  void set_weight(std::string_view name, const TensorView& values);

 private:
  explicit Model(runtime::State state);

  std::unique_ptr<runtime::State> state_;
};

}  // namespace headwise
