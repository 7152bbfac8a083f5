#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <type_traits>

#include <functional>
#include "headwise/error.h"
#include "headwise/tensor.h"

namespace headwise {

/// The parts in a row, as a stream prints them.
template <class... Parts>
[[nodiscard]] std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(12);
  const auto append = [&]<class Part>(const Part& part) {
    if constexpr (std::is_same_v<Part, Dims> || std::is_same_v<Part, DType>) {
      text << to_string(part);
    } else {
      text << part;
    }
  };
  (append(parts), ...);
  return text.str();
}

/// "a, b, c": what `projection` makes of each item.
template <class Items, class Projection = std::identity>
[[nodiscard]] std::string listed(const Items& items, const Projection& projection = {}) {
  std::string text;
  for (const auto& item : items) text += concatenate(text.empty() ? "" : ", ", std::invoke(projection, item));
  return text;
}

/// Throws an error whose message is the parts in a row.
template <class Error = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concatenate(parts...));
}

}  // namespace headwise
