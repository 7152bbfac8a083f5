#include "engine/cpu/isa.h"

#include <cstdlib>
#include <string_view>

#include "engine/core/fail.h"
#include "isa_table.h"

namespace headwise::cpu {

// clang-format off
#define HEADWISE_DECLARE(name, runs_here) namespace name { extern const Isa isa; }
// clang-format on
HEADWISE_FOR_EACH_ISA(HEADWISE_DECLARE)

namespace {

std::vector<const Isa*> detect() {
  std::vector<const Isa*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
#endif
#define HEADWISE_ADD(name, runs_here) \
  if (runs_here) found.push_back(&name::isa);
  HEADWISE_FOR_EACH_ISA(HEADWISE_ADD)
  if (found.empty()) fail("this build has no kernels that this processor can run");
  return found;
}

const Isa& choose() {
  const char* forced = std::getenv("HEADWISE_ISA");
  if (forced == nullptr || *forced == '\0') return *available_isas().front();
  for (const Isa* isa : available_isas()) {
    if (std::string_view(isa->name) == forced) return *isa;
  }
  fail("HEADWISE_ISA is '", forced, "'; this build on this processor can run: ", listed(available_isas(), &Isa::name));
}

}  // namespace

const std::vector<const Isa*>& available_isas() {
  static const std::vector<const Isa*> isas = detect();
  return isas;
}

const Isa& active_isa() {
  static const Isa& isa = choose();
  return isa;
}

const Kernels& kernels_for(DType dtype) {
  return dtype == DType::float64 ? active_isa().float64 : active_isa().float32;
}

}  // namespace headwise::cpu
