// Cuts samples into micro-batches, small enough for their activations to stay in a core's cache. Each is padded only
// to its own longest sample. The cut depends on the samples alone, and never on the threads.
#pragma once

#include "models/runtime/pass.h"

namespace headwise::runtime {

/// Whether the weights and their gradients fit a level-2 cache beside a micro-batch's activations.
[[nodiscard]] inline bool has_few_weights(const State& state) { return state.layout.dense_size() <= Index{1} << 17; }

/// Where a micro-batch begins among the samples, and among the positions of them all.
struct Boundary {
  Index sample, position;
};

class MicroBatches {
 public:
  MicroBatches(const Workload& workload, Mode mode);

  /// Into equal parts, as many as a whole batch of its longest sample would have. The last boundary is the end.
  void cut_batch(std::span<const Index> batch, Index batch_size, std::vector<Boundary>& boundaries) const;
  [[nodiscard]] Capacity capacity_for_batches(Index batch_size) const;
  [[nodiscard]] Index usual_count_in_a_batch(Index batch_size) const;

  /// Where the order is free: sorts `samples`, the longest first, so that little is padding.
  [[nodiscard]] std::vector<Boundary> sort_and_cut(std::vector<Index>& samples) const;

 private:
  [[nodiscard]] Index samples_in_each(Index batch_size, Index length) const;
  [[nodiscard]] Index longest(std::span<const Index> samples) const;

  /// For each sample, the positions that a pass computes of its longest input.
  std::vector<Index> lengths_;
  Index rows_per_position_ = 1;
  Index min_rows_;
};

[[nodiscard]] inline std::span<const Index> samples_between(std::span<const Index> samples, const Boundary* first) {
  return samples.subspan(first[0].sample, first[1].sample - first[0].sample);
}

[[nodiscard]] Capacity capacity_for(std::span<const Boundary> boundaries);

}  // namespace headwise::runtime
