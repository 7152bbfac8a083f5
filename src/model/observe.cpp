#include "model/observe.h"

#include "core/fail.h"
#include "core/views.h"
#include "model/pass.h"

namespace headwise::model {
namespace {

class Recorder final : public Probe {
 public:
  explicit Recorder(const State& state) : state_(state) {}

  void attended(NodeId node, const Inputs& inputs) override {
    const auto input_of = [&](NodeId id) { return state_.anatomy.nodes[id].stream.value_or(0); };
    const auto one_sample = [](const TensorView& view) {
      Array array = to_array(view);
      array.shape = {view.shape[1], view.shape[2], view.shape[3]};
      return array;
    };
    calls.push_back({node, one_sample(inputs.x), one_sample(inputs.context), one_sample(inputs.q), one_sample(inputs.k),
                     input_of(node), input_of(state_.graph.nodes[node].inputs.back())});
  }

  std::vector<AttentionCall> calls;

 private:
  const State& state_;
};

}  // namespace

std::vector<AttentionCall> observe(const State& state, const Samples& samples, Index sample, const Context& context) {
  if (sample < 0 || sample >= samples.count) fail("sample is ", sample, ", and the data has ", samples.count);
  const Setting setting(state, samples);
  Recorder recorder(state);
  Team team(context);
  Pass(setting, Purpose::observe, 1).forward({.samples = {&sample, 1}, .probe = &recorder}, team);
  return std::move(recorder.calls);
}

}  // namespace headwise::model
