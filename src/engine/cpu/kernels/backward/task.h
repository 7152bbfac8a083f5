// How a worker goes through the cells of a backward pass.
#pragma once

#include "engine/core/worker.h"
#include "engine/cpu/plans.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Calls `kernel.run(cell, next)`, where `next` is the cell that this worker will take after it, if known.
template <class Kernel>
HEADWISE_INLINE void run_cells(const BackwardPlan& plan, const BackwardSchedule& schedule, Worker& worker) {
  Kernel kernel(plan, worker);
  Cell cell;
  Cell next;
  for (Index task = 0; worker.next(task);) {
    for (Index step = 0; find_cell(schedule, task, step, cell); ++step) {
      if (step > 0 && worker.stopped()) return;
      for (const Index earlier : cell.after) {
        if (earlier >= 0 && !worker.wait_for(earlier)) return;
      }
      const bool known = find_cell(schedule, task, step + 1, next) ||
                         (worker.upcoming() >= 0 && find_cell(schedule, worker.upcoming(), 0, next));
      kernel.run(cell, known ? &next : nullptr);
    }
  }
}

}  // namespace headwise::cpu::HEADWISE_ISA
