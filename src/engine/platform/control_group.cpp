#include "engine/platform/control_group.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <locale>

namespace headwise {
namespace {

constexpr double no_limit = std::numeric_limits<double>::infinity();

/// A file says that there is no limit with "max" or -1.
double limit_in(const std::string& path, int word = 0) {
  std::ifstream file(path);
  file.imbue(std::locale::classic());
  double number = 0;
  while (file >> number && word > 0) --word;
  if (file.fail() || number <= 0) return no_limit;
  return number;
}

void tighten(ControlGroupLimits& limits, const std::string& folder) {
  const auto share = [&](double quota, double period) {
    if (period != no_limit) limits.processors = std::min(limits.processors, quota / period);
  };
  share(limit_in(folder + "/cpu.max"), limit_in(folder + "/cpu.max", 1));
  share(limit_in(folder + "/cpu.cfs_quota_us"), limit_in(folder + "/cpu.cfs_period_us"));
  limits.memory_bytes =
      std::min({limits.memory_bytes, limit_in(folder + "/memory.max"), limit_in(folder + "/memory.limit_in_bytes")});
}

}  // namespace

ControlGroupLimits control_group_limits(const std::string& root) {
  ControlGroupLimits limits{no_limit, no_limit};
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string number;
  std::string controllers;  // None in version 2. In version 1 they name the mount.
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
    const std::string mount = std::string(root).append("/sys/fs/cgroup/").append(controllers);
    // A container may be told its path on the host, and have its own group at the top of the mount.
    for (auto end = group.size(); end != std::string::npos; end = group.rfind('/')) {
      group.resize(end);
      tighten(limits, mount + group);
    }
  }
  return limits;
}

}  // namespace headwise
