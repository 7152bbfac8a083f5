#include "model/crew.h"

#include <bit>

namespace headwise::model {
namespace {

/// Whether the weights and their gradients fit a level-2 cache beside a part's activations.
bool is_small(const State& state) { return state.layout.dense_size() <= Index{1} << 17; }

Context with_threads_for_parts(const Setting& setting, Index tasks, const Team& team) {
  const Index threads = team.threads();
  // A small model's operations are too brief to share out, however few its parts are.
  const bool shares_operations = !is_small(setting.state) && 2 * tasks <= threads;
  Context context = team.context();
  context.threads = static_cast<int>(shares_operations ? 1 : clamped(tasks, 1, threads));
  return context;
}

}  // namespace

Index part_count(const Setting& setting, Index count) {
  Index rows = 1;
  for (const InputRole& input : setting.state.anatomy.inputs) {
    rows = larger(rows, rows_of(setting.state, setting.samples, input.node));
  }
  // Each part reads all the weights and writes all their gradients, which takes many rows to pay for.
  const Index least_rows = is_small(setting.state) ? 160 : 384;
  const auto wanted = static_cast<std::uint64_t>(larger(count * rows / least_rows, 1));
  return smaller(static_cast<Index>(std::bit_floor(wanted)), count);
}

Crew::Crew(const Setting& setting, Purpose purpose, Index capacity, Index tasks, double other_bytes,
           const Context& context)
    : team_(context), parts_context_(with_threads_for_parts(setting, tasks, team_)), parts_team_(parts_context_) {
  const double bytes = passes_.emplace_back(setting, purpose, capacity).bytes();
  check_memory(other_bytes + bytes * parts_context_.threads, purpose == Purpose::differentiate
                                                                 ? "training this network on this data"
                                                                 : "running this network on this data");
  while (std::ssize(passes_) < parts_context_.threads) passes_.emplace_back(setting, purpose, capacity);
}

}  // namespace headwise::model
