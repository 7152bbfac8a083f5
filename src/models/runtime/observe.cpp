#include "models/runtime/observe.h"

#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "models/runtime/pass.h"

namespace headwise::runtime {
namespace {

class Recorder final : public AttentionHook {
 public:
  explicit Recorder(const State& state) : state_(state) {}

  void attended(NodeId node, const Inputs& inputs) override {
    const auto input_of = [&](NodeId id) { return state_.analysis.nodes[id].stream.value_or(0); };
    const auto one_sample = [](const TensorView& view) {
      Array array = to_array(view);
      array.shape = {view.shape[1], view.shape[2], view.shape[3]};
      return array;
    };
    calls.push_back({node, one_sample(inputs.x), one_sample(inputs.context), one_sample(inputs.q), one_sample(inputs.k),
                     one_sample(inputs.v), one_sample(inputs.heads), input_of(node),
                     input_of(state_.graph.nodes[node].inputs.back())});
  }

  std::vector<AttentionCall> calls;

 private:
  const State& state_;
};

}  // namespace

std::vector<AttentionCall> observe(const State& state, const Samples& samples, Index sample, const Context& context) {
  if (sample < 0 || sample >= samples.count) fail("sample is ", sample, ", and the data has ", samples.count);
  const Workload workload(state, samples, context);
  Recorder recorder(state);
  Team team(context);
  Pass(workload, Mode::observe, {}).forward({.samples = {&sample, 1}, .hook = &recorder}, team);
  return std::move(recorder.calls);
}

}  // namespace headwise::runtime
