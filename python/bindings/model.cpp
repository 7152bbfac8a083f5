#include "model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "models/runtime/generate.h"
#include "models/runtime/graph_json.h"
#include "models/runtime/model_file.h"
#include "models/runtime/text.h"
#include "models/runtime/trainer.h"
#include "models/store/utf8.h"

namespace headwise::python {
namespace {

using namespace nb::literals;
using runtime::Labels;
using runtime::State;
using store::Json;
using Texts = std::vector<std::string>;
using Path = std::filesystem::path;

/// For each input of text, the least and the most positions that a batch gets.
std::vector<std::vector<Index>> text_lengths(const State& state) {
  if (text_task(state) == runtime::TextTask::none) return {};
  std::vector<std::vector<Index>> lengths{{padded_length(state, 1), padded_length(state, longest(state, 0))}};
  if (state.analysis.inputs.size() == 2) {
    const Index fixed = state.graph.nodes[state.analysis.inputs[1].node].shape[0];
    lengths.push_back({larger(fixed, 1), longest(state, 1)});
  }
  return lengths;
}

/// Everything but the graph and the weights.
Json describe(const State& state, const Context& /*context*/) {
  constexpr std::array tasks{"none", "whole", "each_token", "causal", "encoder_decoder"};
  return Json::Object{{"source", state.source},
                      {"messages", state.messages},
                      {"seed", std::to_string(state.seed)},
                      {"steps", state.moments.steps},
                      {"history", to_json(state.history)},
                      {"unfinished", has_unfinished_run(state)},
                      {"text_task", tasks.at(static_cast<std::size_t>(text_task(state)))},
                      {"gives_logits", gives_logits(state)},
                      {"generates", generates(state)},
                      {"restored_epoch", restored_epoch(state)},
                      {"text_lengths", text_lengths(state)}};
}

void train(BoundModel& self, const nb::dict& arrays, const std::string& name, const std::optional<nb::dict>& validation,
           std::optional<Index> epochs, bool resume, const std::optional<Path>& checkpoint, bool shuffle,
           nb::handle on_step, nb::handle on_epoch) {
  Arguments arguments;
  runtime::TrainingData data{.training = to_data(arrays, arguments), .name = name};
  TrainOptions options{.epochs = epochs, .resume = resume, .checkpoint = checkpoint, .shuffle = shuffle};
  if (validation) data.validation = to_data(*validation, arguments);
  if (const auto report = with_gil<Index, Index, Index, Index, double>(on_step)) {
    options.on_step = [report](const Step& step) { report(step.epoch, step.epochs, step.step, step.steps, step.loss); };
  }
  if (const auto report = with_gil<const Json&>(on_epoch)) {
    options.on_epoch = [report](const Epoch& epoch) { report(runtime::to_json(epoch)); };
  }
  self.use(runtime::train, data, options);
}

nb::object predict(BoundModel& self, const nb::dict& arrays, nb::handle progress) {
  return to_numpy(self.use_on(arrays, Labels::ignored, progress, runtime::predict));
}

std::pair<double, std::optional<double>> evaluate(BoundModel& self, const nb::dict& arrays, nb::handle progress) {
  const Metrics metrics = self.use_on(arrays, Labels::required, progress, runtime::evaluate);
  return {metrics.loss, metrics.accuracy};
}

nb::tuple encode_texts(BoundModel& self, const Texts& texts, const Texts& targets, bool learn,
                       const std::optional<std::string>& unit_name, bool in_windows) {
  runtime::EncodedTexts encoded = self.use([&](State& state, const Context& context) {
    const auto unit = unit_name ? std::optional(runtime::Vocabulary::unit_named(*unit_name)) : std::nullopt;
    if (learn) learn_vocabulary(state, texts, targets, unit, context);
    return runtime::encode_texts(state, texts, targets, in_windows, context);
  });
  nb::dict arrays;
  for (auto& [name, array] : encoded.arrays) arrays[decoded(name)] = nb::cast(std::move(array));
  return nb::make_tuple(arrays, encoded.truncated, encoded.tokens, encoded.unknown_tokens);
}

nb::tuple translate(BoundModel& self, const runtime::Column& sources, const Texts& targets, Index max_tokens,
                    double temperature, std::uint64_t seed, nb::handle progress) {
  const runtime::Progress report = with_gil<Index, Index>(progress);
  const runtime::Translations result = self.use([&](const State& state, const Context& context) {
    return runtime::translate(state, sources, targets, {max_tokens, temperature, seed}, context, report);
  });
  return nb::make_tuple(result.texts, result.matches, result.unfinished);
}

/// Each letter that the first input's vocabulary changes, with what it becomes.
std::vector<std::pair<std::string, std::string>> case_folding(const State& state, const Context& /*context*/) {
  constexpr char32_t last_letter = 0x1ffff;
  const runtime::Folding folding =
      state.language.source ? state.language.source->rules().folding : runtime::Folding::none;
  std::vector<std::pair<std::string, std::string>> changes;
  for (char32_t letter = 1; letter <= last_letter; ++letter) {
    const std::array<char32_t, 3> result = folded(letter, folding);
    if (result[0] == letter && result[1] == 0) continue;
    auto& [from, to] = changes.emplace_back();
    append_character(from, letter);
    for (const char32_t character : result) {
      if (character != 0) append_character(to, character);
    }
  }
  return changes;
}

void bind_text(nb::class_<BoundModel>& type) {
  type.def("encode_texts", encode_texts, "texts"_a, "targets"_a, "learn"_a, "unit"_a.none(), "in_windows"_a = true)
      .def("translate", translate, "sources"_a, "targets"_a, "max_tokens"_a, "temperature"_a, "seed"_a,
           "progress"_a.none())
      .def("case_folding", [](BoundModel& self) { return self.use(case_folding); })
      .def("language",
           [](BoundModel& self) {
             return self.use([](const State& state, const Context&) { return to_json(state.language); });
           })
      .def("set_language",
           [](BoundModel& self, const std::string& json) {
             self.use([&](State& state, const Context&) { state.language = read_language(Json::parse(json), state); });
           })
      .def("predict_text",
           [](BoundModel& self, const std::string& text) { return to_numpy(self.use(runtime::predict_text, text)); })
      .def(
          "generate",
          [](BoundModel& self, const std::string& text, Index max_tokens, double temperature, std::uint64_t seed,
             nb::handle on_text) {
            const auto report = with_gil<const std::string&>(on_text);
            return self.use([&](const State& state, const Context& context) {
              return generate(state, text, {max_tokens, temperature, seed}, context, report);
            });
          },
          "text"_a, "max_tokens"_a, "temperature"_a, "seed"_a, "on_text"_a.none());
}

template <class Make>
BoundModel* made(const Make& make) {
  return new BoundModel(run_released(false, make));
}

}  // namespace

runtime::Dataset to_data(const nb::dict& arrays, Arguments& arguments) {
  runtime::Dataset data;
  for (const auto& [key, array] : arrays) {
    const auto name = nb::cast<std::string>(key);
    if (nb::isinstance<runtime::Column>(array)) {
      data.texts[name] = nb::cast<const runtime::Column*>(array);
    } else {
      data.arrays[name] = arguments.input(array, name);
    }
  }
  return data;
}

nb::object to_numpy(Array array) {
  auto* held = new std::vector<float>(std::move(array.values));
  const nb::capsule owner(held, [](void* memory) noexcept { delete static_cast<std::vector<float>*>(memory); });
  const std::vector<std::size_t> sizes(array.shape.begin(), array.shape.end());
  held->reserve(1);  // NumPy wants an address even for no elements.
  return nb::ndarray<nb::numpy, float>(held->data(), sizes.size(), sizes.data(), owner).cast();
}

void bind_model(nb::module_& module) {
  nb::class_<runtime::Column>(module, "Texts")
      .def("__init__",
           [](runtime::Column* texts, runtime::Ids ids, std::vector<Index> starts, Index length) {
             new (texts) runtime::Column{length, length, std::move(ids), std::move(starts)};
           })
      .def_prop_ro("shape", [](const runtime::Column& texts) { return nb::make_tuple(texts.count(), texts.length); })
      .def("tolist", [](const runtime::Column& texts) {
        std::vector<runtime::Ids> rows(texts.count(), runtime::Ids(texts.length));
        for (Index row = 0; row < texts.count(); ++row) texts.copy_ids(row, {0, texts.length}, rows[row].data());
        return rows;
      });
  nb::class_<BoundModel> type(module, "Model");
  type.def_static("parse",
                  [](const std::string& source, const std::string& network, std::uint64_t seed) {
                    return made([&](const Context& context) {
                      return runtime::parse_model("<source>", source, {network, seed}, context);
                    });
                  })
      .def_static(
          "load",
          [](const Path& path, const std::string& network, std::uint64_t seed) {
            return made([&](const Context& context) { return runtime::load_model(path, {network, seed}, context); });
          })
      .def("save", [](BoundModel& self, const Path& path) { self.use(runtime::save_model, path); })
      .def("graph", [](const BoundModel& self) { return runtime::to_json(self.graph(), /*with_blocks=*/true); })
      .def("summary", [](const BoundModel& self) { return Json(summarize(self.graph())); })
      .def("set_threads", &BoundModel::set_threads)
      .def("describe", [](BoundModel& self) { return self.use(describe); })
      .def("set_seed", [](BoundModel& self,
                          std::uint64_t seed) { self.use([&](State& state, const Context&) { state.seed = seed; }); })
      .def("weights",
           [](BoundModel& self) {
             nb::dict weights;
             for (std::size_t index = 0; index < self.graph().weights.size(); ++index) {
               weights[self.graph().weights[index].name.c_str()] =
                   to_numpy(self.use([&](const State& state, const Context&) { return read_weight(state, index); }));
             }
             return weights;
           })
      .def("set_weights",
           [](BoundModel& self, const nb::dict& arrays) {
             Arguments arguments;
             self.use(runtime::write_weights, to_data(arrays, arguments).arrays);
           })
      .def("train", train, "data"_a, "name"_a, "validation"_a.none(), "epochs"_a.none(), "resume"_a,
           "checkpoint"_a.none(), "shuffle"_a, "on_step"_a.none(), "on_epoch"_a.none())
      .def("predict", predict, "data"_a, "progress"_a.none())
      .def("evaluate", evaluate, "data"_a, "progress"_a.none());
  module.attr("MAX_GENERATED_TOKENS") = runtime::max_generated_tokens;
  bind_text(type);
  bind_heads(type);
}

}  // namespace headwise::python
