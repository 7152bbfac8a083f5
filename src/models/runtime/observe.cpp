#include "models/runtime/observe.h"

#include "engine/core/fail.h"
#include "models/runtime/pass.h"

namespace headwise::runtime {
namespace {

/// A copy of [1, heads, length, size], without its first axis.
Array one_sample(const TensorView& view) {
  Array array = to_array(view);
  array.shape = {view.shape[1], view.shape[2], view.shape[3]};
  return array;
}

}  // namespace

std::vector<AttentionCall> observe(const State& state, const Samples& samples, Index sample, const Context& context) {
  if (sample < 0 || sample >= samples.count) fail("sample is ", sample, ", and the data has ", samples.count);
  const Workload workload(state, samples, context);
  const auto input_of = [&](NodeId id) { return state.analysis.nodes[id].stream.value_or(0); };
  std::vector<AttentionCall> calls;
  const auto record = [&](NodeId node, const AttentionTensors& seen) {
    calls.push_back({node, one_sample(seen.x), one_sample(seen.context), one_sample(seen.q), one_sample(seen.k),
                     one_sample(seen.v), one_sample(seen.heads), input_of(node),
                     input_of(state.graph.nodes[node].inputs.back())});
  };
  Team team(context);
  Pass(workload, Mode::observe, {}).forward({.samples = {&sample, 1}, .on_attention = record}, team);
  return calls;
}

}  // namespace headwise::runtime
