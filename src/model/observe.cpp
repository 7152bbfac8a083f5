#include "model/observe.h"

#include "core/fail.h"
#include "core/views.h"
#include "model/pass.h"

namespace headwise::model {
namespace {

class Recorder final : public Probe {
 public:
  explicit Recorder(const State& state) : state_(state) {}

  void attended(NodeId node, const TensorView& q, const TensorView& k) override {
    const auto input_of = [&](NodeId id) { return state_.anatomy.nodes[id].stream.value_or(0); };
    calls.push_back({node, to_array(q), to_array(k), input_of(node), input_of(state_.graph.nodes[node].inputs.back())});
    for (Array* array : {&calls.back().q, &calls.back().k})
      array->shape = {array->shape[1], array->shape[2], array->shape[3]};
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
