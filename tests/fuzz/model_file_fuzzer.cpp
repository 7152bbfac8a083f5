// libFuzzer's entry to the model file's reader, which in this build ignores the checksum. Anything but a model that
// runs or a refusal is a fault.

#include <fstream>

#include "engine/platform/platform.h"
#include "exercise.h"
#include "models/runtime/generate.h"
#include "models/runtime/model_file.h"
#include "models/store/unfinished.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace headwise::runtime;
  const headwise::store::UnfinishedFile file(std::filesystem::temp_directory_path() /
                                             (std::to_string(headwise::platform::process_id()) + ".safetensors"));
  std::ofstream(file.path(), std::ios::binary)
      .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  const headwise::Context context{.threads = 1};
  try {
    State state = load_model(file.path(), {});
    if (!is_small(state.graph) || state.language.length > 1000) return 0;
    exercise(state);
    (void)predict_text(state, "İyi café, 1", context);
    (void)generate(state, "so good", {.max_tokens = 3}, context);
  } catch (const headwise::InvalidArgument&) {
    return 0;
  } catch (const std::runtime_error&) {
    return 0;  // Its weights make NaN.
  }
  return 0;
}
