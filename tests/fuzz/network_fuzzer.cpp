// libFuzzer's entry to the .neural reader. Anything but a graph or a diagnostic is a fault.
#include "exercise.h"
#include "models/language/network.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view source(reinterpret_cast<const char*>(data), size);
  try {
    if (!headwise::runtime::is_small(headwise::language::read_network("fuzz", source).graph)) return 0;
  } catch (const headwise::InvalidArgument&) {
    return 0;
  }
  headwise::runtime::State state = headwise::runtime::parse_model("fuzz", source, {});
  headwise::runtime::exercise(state);
  return 0;
}
