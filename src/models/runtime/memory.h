#pragma once

#include <cmath>
#include <string_view>

#include "engine/core/fail.h"
#include "engine/platform/platform.h"

namespace headwise::runtime {

/// Throws InvalidArgument, naming `what`, if that many bytes are more than this process can have.
inline void check_memory(double bytes, std::string_view what) {
  static const double usable = platform::usable_bytes();
  const auto gigabytes = [](double count) { return std::round(count / 1e8) / 10; };
  if (bytes <= usable) return;
  fail(what, " needs ", gigabytes(bytes), " GB of memory, and the limit on this machine is ", gigabytes(usable), " GB");
}

}  // namespace headwise::runtime
