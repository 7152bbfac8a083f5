// The kernels of each instruction set, and the choice between them. cmake/Kernels.cmake has the table of them.
#pragma once

#include <cstddef>
#include <vector>

#include "engine/core/worker.h"
#include "engine/cpu/plans.h"
#include "engine/cpu/stats_plan.h"

namespace headwise::cpu {

/// The kernels that compute in one type: float or double.
struct Kernels {
  Index lanes;
  /// The rows that go across the lanes of a register tile.
  Index panel_width;
  void (*prefill)(const ForwardPlan&, Worker&);
  void (*decode)(const ForwardPlan&, Worker&);
  /// A task joins the splits of one row.
  void (*merge)(const ForwardPlan&, Worker&);
  /// Writes the weights, given the statistics.
  void (*weights)(const ForwardPlan&, Worker&);
  void (*backward)(const BackwardPlan&, const BackwardSchedule&, Worker&);
  void (*decode_backward)(const BackwardPlan&, const BackwardSchedule&, Worker&);
  void (*matmul)(const MatmulPlan&, Worker&);
  void (*head_stats)(const StatsPlan&, Worker&);
  /// Converts through the kernels' type.
  void (*copy)(const Strided& source, const Strided& destination, Index rows, Index columns);
};

struct Isa {
  const char* name;
  Kernels float32, float64;
  /// Runs independent float32 multiply-adds, and returns how many operations that was.
  double (*multiply_add_loop)(Index iterations);
  /// Reads every byte once, and returns something that depends on them all.
  float (*read_loop)(const std::byte* data, Index bytes);
};

/// Best first.
[[nodiscard]] const std::vector<const Isa*>& available_isas();

[[nodiscard]] const Isa& active_isa();

[[nodiscard]] const Kernels& kernels_for(DType dtype);

}  // namespace headwise::cpu
