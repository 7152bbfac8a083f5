#include "models/layers/kernel_table.h"

#include <string_view>

#include "engine/core/fail.h"
#include "engine/cpu/isa.h"
#include "isa_table.h"

namespace headwise::layers {

// clang-format off
#define HEADWISE_DECLARE(name, runs_here) namespace name { extern const TrainingKernels table; }
// clang-format on
HEADWISE_FOR_EACH_ISA(HEADWISE_DECLARE)

namespace {

const TrainingKernels& table_for(std::string_view isa) {
#define HEADWISE_MATCH(name, runs_here) \
  if (isa == #name) return name::table;
  HEADWISE_FOR_EACH_ISA(HEADWISE_MATCH)
  fail("the trainer was built without the instruction set ", isa);
}

}  // namespace

const TrainingKernels& kernels() {
  static const TrainingKernels& active = table_for(cpu::active_isa().name);
  return active;
}

}  // namespace headwise::layers
