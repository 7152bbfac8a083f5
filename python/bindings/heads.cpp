// Looking at a model's heads, and removing them.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "engine/core/fail.h"
#include "model.h"
#include "models/runtime/generate.h"
#include "models/runtime/observe.h"
#include "models/runtime/pruning.h"

namespace headwise::python {
namespace {

using namespace nb::literals;
using runtime::Labels;
using runtime::Samples;
using runtime::State;

/// The calls, the sample's ids for each input, and the number of samples, which `read(state, context)` gives.
template <class Read>
nb::tuple observe(BoundModel& self, Index sample, const Read& read) {
  std::vector<runtime::Ids> ids;
  Index count = 0;
  std::vector<runtime::AttentionCall> calls = self.use([&](const State& state, const Context& context) {
    const Samples samples = read(state, context);
    count = samples.count;
    std::vector<runtime::AttentionCall> result = runtime::observe(state, samples, sample, context);
    for (const runtime::Column& input : samples.inputs) {
      runtime::Ids& own = ids.emplace_back(input.numbers == nullptr ? input.size : 0);
      if (!own.empty()) input.copy_ids(sample, {0, input.size}, own.data());
    }
    return result;
  });
  nb::list rows;
  for (runtime::AttentionCall& call : calls) {
    rows.append(nb::make_tuple(call.node, to_numpy(std::move(call.q)), to_numpy(std::move(call.k)),
                               to_numpy(std::move(call.v)), to_numpy(std::move(call.heads)), call.query_input,
                               call.key_input, to_numpy(std::move(call.x)), to_numpy(std::move(call.context))));
  }
  return nb::make_tuple(rows, ids, count);
}

nb::tuple observe_data(BoundModel& self, const nb::dict& arrays, Index sample) {
  Arguments arguments;
  const runtime::Dataset data = to_data(arrays, arguments);
  return observe(self, sample, [&](const State& state, const Context& context) {
    return Samples(state, data, Labels::ignored, context);
  });
}

nb::tuple observe_text(BoundModel& self, const std::string& text) {
  return observe(self, 0,
                 [&](const State& state, const Context& context) { return sample_of_text(state, text, context); });
}

void replace_heads(BoundModel& self, runtime::NodeId node, Index sample, nb::handle outputs) {
  Arguments arguments;
  Array array = runtime::to_array(arguments.input(outputs, "outputs"));
  self.use([&](State& state, const Context&) {
    const auto& layer = std::get<language::op::Attention>(state.graph.nodes.at(node).operation);
    if (array.shape.rank() != 3 || array.shape[0] != layer.heads || array.shape[2] != layer.value_dim)
      fail("the outputs have shape ", array.shape, ", which is not the layer's");
    state.replaced_heads[{node, sample}] = std::move(array);
  });
}

nb::tuple prune(BoundModel& self, const nb::dict& arrays, Index heads, nb::handle progress) {
  runtime::Pruned pruned = self.use_on(arrays, Labels::required, progress, runtime::prune, heads);
  return nb::make_tuple(nb::cast(new BoundModel(std::move(pruned.state)), nb::rv_policy::take_ownership), pruned.kept);
}

}  // namespace

void bind_heads(nb::class_<BoundModel>& type) {
  type.def("observe_data", observe_data)
      .def("observe_text", observe_text)
      .def("replace_heads", replace_heads)
      .def("prune", prune, "data"_a, "heads"_a, "progress"_a.none())
      .def("copy", [](BoundModel& self) {
        return new BoundModel(self.use([](const State& state, const Context&) {
          State copy = with_groups(state, {});
          copy.replaced_heads = state.replaced_heads;
          return copy;
        }));
      });
}

}  // namespace headwise::python
