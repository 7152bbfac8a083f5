#pragma once

#include <functional>

#include "models/runtime/data_parallel.h"

namespace headwise::runtime {

/// Called on the calling thread with the samples done so far, and their total.
using Progress = std::function<void(Index done, Index total)>;

/// 0, 1, 2, …
[[nodiscard]] std::vector<Index> first_indices(Index count);

/// Throws if the totals has no rows, since the mean would be undefined.
[[nodiscard]] Metrics metrics_of(const Graph& graph, const layers::LossTotals& totals);

/// Takes chosen samples through the graph, micro-batch by micro-batch.
class SampleLoop {
 public:
  SampleLoop(const Workload& workload, Mode mode, std::vector<Index> samples, double other_bytes,
             const Context& context);

  /// Calls `body(pass, micro-batch, team)` for each micro-batch, on any thread, and then `gather(result)` on them in
  /// order.
  template <class Result, class Body, class Gather>
  void run(const Body& body, const Gather& gather, const Progress& progress = {}) {
    std::vector<Result> results(smaller(micro_batches_, micro_batches_at_once_));
    for (Index first = 0; first < micro_batches_; first += micro_batches_at_once_) {
      const Index tasks = smaller(micro_batches_at_once_, micro_batches_ - first);
      parallel_.run(tasks, [&](Index task, Pass& pass, Team& team) {
        results[task] = body(pass, {samples_between(samples_, &boundaries_[first + task])}, team);
      });
      for (Index task = 0; task < tasks; ++task) gather(results[task]);
      if (progress) progress(boundaries_[first + tasks].sample, std::ssize(samples_));
    }
  }

 private:
  std::vector<Index> samples_;
  std::vector<Boundary> boundaries_;
  Index micro_batches_;
  DataParallel parallel_;
  Index micro_batches_at_once_;
};

[[nodiscard]] layers::LossTotals score(SampleLoop& loop, const Progress& progress = {});

[[nodiscard]] Array predict(const State& state, const Samples& samples, const Context& context,
                            const Progress& progress = {});
[[nodiscard]] Metrics evaluate(const State& state, const Samples& samples, const Context& context,
                               const Progress& progress = {});

}  // namespace headwise::runtime
