#include "models/runtime/memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "engine/core/control_group.h"
#include "engine/core/fail.h"

namespace headwise::runtime {
namespace {

double usable_bytes() {
  double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  bytes = std::min(bytes, control_group_limits().memory_bytes);
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0) bytes = std::min(bytes, static_cast<double>(limit.rlim_cur));
  return bytes;
}

}  // namespace

void check_memory(double bytes, std::string_view what) {
  static const double usable = usable_bytes();
  const auto gigabytes = [](double count) { return std::round(count / 1e8) / 10; };
  if (bytes <= usable) return;
  fail(what, " needs ", gigabytes(bytes), " GB of memory, and the limit on this machine is ", gigabytes(usable), " GB");
}

}  // namespace headwise::runtime
