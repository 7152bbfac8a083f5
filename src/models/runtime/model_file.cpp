#include "models/runtime/model_file.h"

#include <charconv>
#include <cmath>

#include "engine/core/fail.h"
#include "models/language/limits.h"
#include "models/runtime/graph_json.h"
#include "models/runtime/text.h"
#include "models/store/safetensors.h"

namespace headwise::runtime {
namespace {

using store::Json;

constexpr std::string_view format_name = "headwise";
constexpr std::string_view unicode_case = "Unicode 15";
constexpr Index max_count = Index{1} << 56;

Json vocabulary_json(const std::optional<Vocabulary>& vocabulary) {
  if (!vocabulary) return {};
  const Vocabulary::Rules& rules = vocabulary->rules();
  Json::Object json{{"unit", Vocabulary::unit_names.at(static_cast<std::size_t>(rules.unit))},
                    {"folds", rules.folding != Folding::none},
                    {"has_markers", rules.has_markers},
                    {"tokens", vocabulary->tokens()}};
  if (rules.folding == Folding::unicode) json["case"] = unicode_case;
  return json;
}

std::optional<Vocabulary> read_vocabulary(const Json& json, Index max_tokens) {
  if (json.is_null()) return std::nullopt;
  if (std::ssize(json["tokens"].list()) > max_tokens) fail("its vocabulary is larger than its network's");
  const Vocabulary::Unit unit = Vocabulary::unit_named(json["unit"].text());
  Folding folding = json["folds"].flag() ? Folding::basic : Folding::none;
  if (json.object().contains("case")) {
    if (json["case"].text() != unicode_case) fail("its letter case follows unknown rules");
    folding = Folding::unicode;
  }
  return Vocabulary({unit, folding, json["has_markers"].flag()}, json["tokens"].texts());
}

Json metrics_json(const Metrics& metrics) {
  return Json::Object{{"loss", metrics.loss}, {"accuracy", metrics.accuracy}};
}

Metrics read_metrics(const Json& json) {
  const Json& accuracy = json["accuracy"];
  return {json["loss"].is_null() ? NAN : json["loss"].number(-INFINITY, INFINITY),
          accuracy.is_null() ? std::nullopt : std::optional(accuracy.number(0, 1))};
}

History read_history(const Json& json) {
  History history;
  for (const Json& epoch : json["epochs"].list()) {
    const Json& validation = epoch["validation"];
    history.epochs.push_back({read_metrics(epoch["training"]),
                              validation.is_null() ? std::nullopt : std::optional(read_metrics(validation))});
  }
  history.run_start = json["run_start"].integer(0, std::ssize(history.epochs));
  history.run_end = json["run_end"].integer(0, max_count);
  if (json.object().contains("data")) history.run_data = {json["data"]["name"].text(), json["data"]["checksum"].text()};
  return history;
}

/// The oldest format that can hold this model, so that earlier releases open as many files as they can.
Index oldest_version_for(const State& state) {
  const Language& language = state.language;
  const language::Training& training = state.graph.training;
  if (training.restore_best_weights || !training.class_weight.empty() || has_spaced_words(language)) return 3;
  const bool has_unicode_case = language.source && language.source->rules().folding == Folding::unicode;
  return has_unicode_case || !language.columns.empty() || state.history.run_data ? 2 : 1;
}

/// Views of the arrays that a file holds, by their names there. Saving reads them, and loading fills them.
store::Tensors tensors_of(const State& state) {
  store::Tensors tensors;
  for (std::size_t index = 0; index < state.graph.weights.size(); ++index) {
    const auto add = [&](const std::string& prefix, const Buffer<float>& all) {
      if (!all.empty()) tensors[prefix + state.graph.weights[index].name] = state.layout.view(all.data(), index);
    };
    add("", state.weights);
    add(state.is_restored ? "last." : "best.", state.set_aside);
    if (state.moments.steps == 0) continue;
    add("optimizer.first.", state.moments.first);
    add("optimizer.second.", state.moments.second);
  }
  return tensors;
}

State read_saved(store::SafetensorsReader& file, Watch& watch) {
  store::Metadata metadata = file.metadata();
  const auto field = [&](std::string_view key) -> const std::string& {
    const auto found = file.metadata().find(key);
    if (found == file.metadata().end()) fail("it has no ", key);
    return found->second;
  };
  Graph graph = graph_from_json(Json::parse(field("graph")));
  if (graph.parameter_count() * Index{sizeof(float)} > file.data_bytes()) fail("it is cut short");
  State state(std::move(graph));
  state.source = field("source");
  state.language = read_language(Json::parse(field("vocabulary")), state);
  state.history = read_history(Json::parse(field("history")));
  state.moments.steps = Json::parse(field("optimizer_steps")).integer(0, max_count);
  std::from_chars(field("seed").data(), field("seed").data() + field("seed").size(), state.seed);
  if (state.moments.steps > 0) state.moments.prepare(state.graph.training.optimizer, state.layout.size());
  if (metadata.contains("set_aside")) {
    state.set_aside = Buffer<float>::zeros(state.layout.size());
    state.is_restored = field("set_aside") == "last";
  }
  const store::Tensors tensors = tensors_of(state);
  file.read(tensors, watch);
  metadata.erase("checksum");
#ifndef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  if (store::checksum(metadata, tensors, watch) != field("checksum")) fail("its contents do not match its checksum");
#endif
  return state;
}

/// Runs `read`, and says which file its complaint is about.
template <class Read>
auto naming_damage(const std::filesystem::path& path, const Read& read) {
  try {
    return read();
  } catch (const InvalidArgument& error) {
    fail(store::name_of(path), " is damaged, or is not a Headwise model: ", error.what());
  }
}

State load_saved(const std::filesystem::path& path, const Context& context) {
  store::SafetensorsReader file = naming_damage(path, [&] { return store::SafetensorsReader(path); });
  store::Metadata metadata = file.metadata();
  if (metadata["format"] != format_name) fail(store::name_of(path), " is a safetensors file, but not a Headwise model");
  const Index version =
      naming_damage(path, [&] { return Json::parse(metadata["format_version"]).integer(1, max_count); });
  if (version > format_version) {
    fail(store::name_of(path), " has format version ", version, ", and this Headwise reads up to ", format_version,
         "; upgrade it");
  }
  Watch watch(context);
  return naming_damage(path, [&] { return read_saved(file, watch); });
}

}  // namespace

Language read_language(const Json& json, const State& state) {
  const Index outputs = state.graph.nodes[state.graph.output].shape.back();
  Language language{read_vocabulary(json["source"], state.analysis.inputs[0].vocabulary),
                    read_vocabulary(json["target"], smaller(state.analysis.inputs.back().vocabulary, outputs)),
                    json["classes"].texts(),
                    json["length"].integer(json["source"].is_null() ? 0 : 1, longest(state, 0))};
  if (json.object().contains("columns")) {
    for (const auto& [array, names] : json["columns"].object()) language.columns[array] = names.texts();
  }
  const TextTask task = text_task(state, has_spaced_words(language));
  const bool needs_target = language.source && task >= TextTask::causal;
  const bool lacks_markers =
      language.target && task == TextTask::encoder_decoder && !language.target->rules().has_markers;
  const bool differ = language.source && language.target && task == TextTask::causal &&
                      language.source->tokens() != language.target->tokens();
  if (needs_target != language.target.has_value() || lacks_markers || differ ||
      std::ssize(language.classes) > larger(outputs, 2)) {
    fail("its vocabulary or classes do not fit its network");
  }
  return language;
}

Json to_json(const Language& language) {
  Json::Object json{{"source", vocabulary_json(language.source)},
                    {"target", vocabulary_json(language.target)},
                    {"classes", language.classes},
                    {"length", language.length}};
  if (!language.columns.empty()) json["columns"] = Json::Object(language.columns.begin(), language.columns.end());
  return json;
}

Json to_json(const Epoch& epoch) {
  return Json::Object{{"training", metrics_json(epoch.training)},
                      {"validation", epoch.validation ? metrics_json(*epoch.validation) : Json()}};
}

Json to_json(const History& history) {
  Json::List epochs;
  for (const Epoch& epoch : history.epochs) epochs.push_back(to_json(epoch));
  Json::Object json{{"epochs", epochs}, {"run_start", history.run_start}, {"run_end", history.run_end}};
  if (const auto& data = history.run_data)
    json["data"] = Json::Object{{"name", data->name}, {"checksum", data->checksum}};
  return json;
}

void check_can_save(const std::filesystem::path& path) { const store::AtomicFile never_committed(path); }

void save_model(const State& state, const std::filesystem::path& path, const Context& context) {
  store::Metadata metadata{{"format", std::string(format_name)},
                           {"format_version", std::to_string(oldest_version_for(state))},
                           {"source", state.source},
                           {"graph", to_json(state.graph).dump()},
                           {"vocabulary", to_json(state.language).dump()},
                           {"history", to_json(state.history).dump()},
                           {"seed", std::to_string(state.seed)},
                           {"optimizer_steps", std::to_string(state.moments.steps)}};
  if (!state.set_aside.empty()) metadata.emplace("set_aside", state.is_restored ? "last" : "best");
  const store::Tensors tensors = tensors_of(state);
  Watch watch(context);
  metadata.emplace("checksum", store::checksum(metadata, tensors, watch));
  store::write_safetensors(path, metadata, tensors, watch);
}

State load_model(const std::filesystem::path& path, const ModelOptions& options, const Context& context) {
  const std::string start = store::InputFile(path).read_text(language::max_file_bytes + 1);
  if (!store::looks_like_safetensors(start)) {
    const bool is_utf16 = start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff");
    const bool is_source =
        path.extension() == ".neural" || is_utf16 || (!start.empty() && start.find('\0') == std::string::npos);
    if (is_source && path.extension() != ".safetensors")
      return parse_model(store::name_of(path), start, options, context);
    fail(store::name_of(path), " is damaged, or is not a Headwise model: it ",
         start.empty() ? "is empty" : "does not begin as a safetensors file");
  }
  State state = load_saved(path, context);
  if (!options.network.empty() && options.network != state.graph.name) {
    fail(store::name_of(path), " holds the network ", state.graph.name, ", not ", options.network);
  }
  return state;
}

}  // namespace headwise::runtime
