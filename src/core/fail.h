#pragma once

#include <sstream>
#include <string>
#include <type_traits>

#include "headwise/error.h"
#include "headwise/tensor.h"

namespace headwise {

/// Throws an error whose message is the parts in a row.
template <class Error = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  const auto append = [&]<class Part>(const Part& part) {
    if constexpr (std::is_same_v<Part, Dims> || std::is_same_v<Part, DType>) {
      message << to_string(part);
    } else {
      message << part;
    }
  };
  (append(parts), ...);
  throw Error(message.str());
}

}  // namespace headwise
