#include "headwise/build_info.h"

#include "cpu/isa.h"

namespace headwise {

BuildInfo build_info() {
  BuildInfo info{HEADWISE_VERSION, HEADWISE_COMPILER, cpu::active_isa().name, {}};
  for (const cpu::Isa* isa : cpu::available_isas()) info.available_isas.emplace_back(isa->name);
  return info;
}

}  // namespace headwise
