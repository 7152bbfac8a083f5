#pragma once

#include <cstdlib>
#include <memory>
#include <string_view>

#include "core/integer.h"

namespace headwise {

/// Throws InvalidArgument, naming `what`, if that many bytes are more than this process can have.
void check_memory(double bytes, std::string_view what);

/// Zeros that start on a cache line. The system provides the pages only as they are touched.
class Floats {
 public:
  Floats() = default;
  explicit Floats(Index count);

  [[nodiscard]] float* data() const;
  [[nodiscard]] bool empty() const { return memory_ == nullptr; }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Free> memory_;
};

}  // namespace headwise
