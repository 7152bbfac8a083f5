#include "models/runtime/micro_batches.h"

#include <algorithm>
#include <bit>

namespace headwise::runtime {

// Each micro-batch reads all the weights and writes all their gradients, which takes many rows to pay for.
MicroBatches::MicroBatches(const Workload& workload, Mode mode)
    : lengths_(workload.samples.count, 1), min_rows_(has_few_weights(workload.state) ? 160 : 384) {
  if (mode == Mode::generate) min_rows_ *= 4;  // A step computes only one row of each sample.
  const GraphAnalysis& analysis = workload.state.analysis;
  for (std::size_t input = 0; input < analysis.inputs.size(); ++input) {
    const Column& column = workload.samples.inputs[input];
    const bool is_trimmed = trims(workload.state, input, mode);
    rows_per_position_ = larger(rows_per_position_, analysis.nodes[analysis.inputs[input].node].rows);
    for (Index sample = 0; sample < std::ssize(lengths_); ++sample) {
      lengths_[sample] = larger(lengths_[sample], is_trimmed ? std::ssize(column.ids_of(sample)) : column.length);
    }
  }
}

/// Cuts a batch into a power of two of micro-batches, each with about min_rows_ rows or more.
Index MicroBatches::samples_in_each(Index batch_size, Index length) const {
  const auto wanted = static_cast<std::uint64_t>(larger(batch_size * length * rows_per_position_ / min_rows_, 1));
  return ceil_div(batch_size, static_cast<Index>(std::bit_floor(wanted)));
}

Index MicroBatches::longest(std::span<const Index> samples) const {
  Index length = 1;
  for (const Index sample : samples) length = larger(length, lengths_[sample]);
  return length;
}

void MicroBatches::cut_batch(std::span<const Index> batch, Index batch_size, std::vector<Boundary>& boundaries) const {
  const Index count = ceil_div(std::ssize(batch), samples_in_each(batch_size, longest(batch)));
  boundaries.assign(1, {0, 0});
  for (Index index = 1; index <= count; ++index) {
    const auto [first, position] = boundaries.back();
    const Index size = index * std::ssize(batch) / count - first;
    boundaries.push_back({first + size, position + size * longest(batch.subspan(first, size))});
  }
}

Capacity MicroBatches::capacity_for_batches(Index batch_size) const {
  const auto [min_length, max_length] = std::ranges::minmax(lengths_);
  return {samples_in_each(batch_size, min_length), 2 * min_rows_ + max_length};
}

Index MicroBatches::usual_count_in_a_batch(Index batch_size) const {
  // One sample in a batch is about so long.
  std::vector<Index> lengths = lengths_;
  const auto usual = lengths.end() - 1 - (std::ssize(lengths) - 1) / (batch_size + 1);
  std::ranges::nth_element(lengths, usual);
  return ceil_div(batch_size, samples_in_each(batch_size, *usual));
}

std::vector<Boundary> MicroBatches::sort_and_cut(std::vector<Index>& samples) const {
  std::ranges::sort(samples, {}, [&](Index sample) { return std::pair(-lengths_[sample], sample); });
  std::vector<Boundary> boundaries{{0, 0}};
  while (boundaries.back().sample < std::ssize(samples)) {
    const auto [first, position] = boundaries.back();
    const Index length = lengths_[samples[first]];
    const Index size = clamped(3 * min_rows_ / (2 * length * rows_per_position_), 1, std::ssize(samples) - first);
    boundaries.push_back({first + size, position + size * length});
  }
  return boundaries;
}

Capacity capacity_for(std::span<const Boundary> boundaries) {
  Capacity capacity{0, 0};
  for (std::size_t index = 1; index < boundaries.size(); ++index) {
    capacity.samples = larger(capacity.samples, boundaries[index].sample - boundaries[index - 1].sample);
    capacity.positions = larger(capacity.positions, boundaries[index].position - boundaries[index - 1].position);
  }
  return capacity;
}

}  // namespace headwise::runtime
