// The limits that a container or a service manager puts on this process, through Linux's control groups.
#pragma once

#include <string>

namespace headwise {

/// Each is infinite where there is no limit.
struct ControlGroupLimits {
  /// Processor time for each second of real time.
  double processors;
  double memory_bytes;
};

/// The tightest among the process's own group and those above it. `root` stands before /proc and /sys.
[[nodiscard]] ControlGroupLimits control_group_limits(const std::string& root = "");

}  // namespace headwise
