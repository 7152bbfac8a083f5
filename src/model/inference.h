#pragma once

#include <functional>
#include <span>

#include "model/crew.h"

namespace headwise::model {

/// Called on the calling thread with the samples done so far, and their total.
using Progress = std::function<void(Index done, Index total)>;

/// 0, 1, 2, …
[[nodiscard]] std::vector<Index> first_indices(Index count);

/// Throws if the tally has no rows, since the mean would be undefined.
[[nodiscard]] Metrics metrics_of(const Graph& graph, const nn::Tally& tally);

/// Takes chosen samples through the graph, part by part.
class Sweep {
 public:
  Sweep(const Setting& setting, Purpose purpose, std::vector<Index> samples, double other_bytes,
        const Context& context);

  /// Calls `body(pass, part, team)` for each part, on any thread, and then `gather(result)` on them in order.
  template <class Result, class Body, class Gather>
  void run(const Body& body, const Gather& gather, const Progress& progress = {}) {
    std::vector<Result> results(smaller(parts_, parts_at_once_));
    for (Index first = 0; first < parts_; first += parts_at_once_) {
      const Index tasks = smaller(parts_at_once_, parts_ - first);
      crew_.run(tasks,
                [&](Index task, Pass& pass, Team& team) { results[task] = body(pass, part(first + task), team); });
      for (Index task = 0; task < tasks; ++task) gather(results[task]);
      if (progress) progress(part_range(first + tasks - 1, parts_, std::ssize(samples_)).end, std::ssize(samples_));
    }
  }

 private:
  [[nodiscard]] Part part(Index index) const;

  std::vector<Index> samples_;
  Index parts_;
  Crew crew_;
  Index parts_at_once_;
};

[[nodiscard]] nn::Tally score(Sweep& sweep, const Progress& progress = {});

[[nodiscard]] Array predict(const State& state, const Samples& samples, const Context& context,
                            const Progress& progress = {});
[[nodiscard]] Metrics evaluate(const State& state, const Samples& samples, const Context& context,
                               const Progress& progress = {});

}  // namespace headwise::model
