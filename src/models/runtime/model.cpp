#include "headwise/model.h"

#include "models/runtime/generate.h"
#include "models/runtime/inference.h"
#include "models/runtime/model_file.h"
#include "models/runtime/trainer.h"

namespace headwise {

Model::Model(runtime::State state) : state_(std::make_unique<runtime::State>(std::move(state))) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Model Model::parse(std::string_view source, const ModelOptions& options) {
  return Model(runtime::parse_model("<source>", source, options));
}

Model Model::load(const std::filesystem::path& path, const ModelOptions& options) {
  return Model(runtime::load_model(path, options));
}

void Model::save(const std::filesystem::path& path) const { runtime::save_model(*state_, path); }

void Model::train(const Data& data, const TrainOptions& options, const Context& context) {
  runtime::train(*state_, {data, options.validation}, options, context);
}

Array Model::predict(const Data& data, const Context& context) const {
  return runtime::predict(*state_, {*state_, data, runtime::Labels::ignored, context}, context);
}

Metrics Model::evaluate(const Data& data, const Context& context) const {
  return runtime::evaluate(*state_, {*state_, data, runtime::Labels::required, context}, context);
}

Array Model::predict_text(std::string_view text, const Context& context) const {
  return runtime::predict_text(*state_, text, context);
}

std::string Model::generate(std::string_view text, const GenerateOptions& options, const Context& context) const {
  return runtime::generate(*state_, text, options, context);
}

const std::vector<std::string>& Model::messages() const { return state_->messages; }
const std::vector<Epoch>& Model::history() const { return state_->history.epochs; }
const std::vector<std::string>& Model::classes() const { return state_->language.classes; }
std::int64_t Model::parameter_count() const { return state_->graph.parameter_count(); }

std::vector<std::string> Model::weight_names() const {
  std::vector<std::string> names;
  for (const language::Weight& weight : state_->graph.weights) names.push_back(weight.name);
  return names;
}

Array Model::weight(std::string_view name) const {
  return runtime::read_weight(*state_, runtime::find_weight(*state_, name));
}

void Model::set_weight(std::string_view name, const TensorView& values) {
  runtime::write_weights(*state_, {{std::string(name), values}});
}

}  // namespace headwise
