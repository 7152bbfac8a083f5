// For libFuzzer; `make fuzz` runs it. Any text must give a graph or an InvalidArgument, and quickly.
#include <cstddef>
#include <cstdint>

#include "headwise/error.h"
#include "neural/network.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    (void)headwise::neural::read_network("fuzz.neural", {reinterpret_cast<const char*>(data), size});
  } catch (const headwise::InvalidArgument&) {
    return 0;
  }
  return 0;
}
