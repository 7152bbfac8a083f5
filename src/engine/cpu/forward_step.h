// Cuts a forward pass into tasks. A row's bits do not depend on the block that it lands in, so the blocks may
// follow the thread count.
#pragma once

#include <optional>

#include "engine/core/team.h"
#include "engine/cpu/isa.h"
#include "engine/cpu/scan.h"

namespace headwise::cpu {

/// One kernel's run over a problem, and the merge of its splits.
class ForwardStep {
 public:
  enum class Kind : std::uint8_t { output, statistics, weights };

  ForwardStep(const ScannedProblem& problem, Kind kind, const ForwardResults& results);

  /// Cuts it for the threads that share it: 0 if one works alone, and a fraction where other steps run beside it.
  void prepare(double threads, Team& team);

  [[nodiscard]] double cost() const { return cost_; }
  [[nodiscard]] Index tasks() const { return plan_.problem.batch * plan_.unit_groups() * plan_.blocks * plan_.splits; }
  void run(Worker& worker) const;

  /// What the splits leave for the merge.
  [[nodiscard]] Index partial_bytes() const;
  [[nodiscard]] double merge_cost() const { return 4 * static_cast<double>(partial_bytes()); }
  [[nodiscard]] Index merge_tasks() const;
  void merge(Worker& worker) const { kernels_.merge(plan_, worker); }

  /// After the merge: a prepared step that computes the inaccurate rows again, if there are any.
  [[nodiscard]] std::optional<ForwardStep> second_attempt() const;

 private:
  const Kernels& kernels_;
  Kind kind_;
  ForwardPlan plan_;
  double cost_;
};

}  // namespace headwise::cpu
