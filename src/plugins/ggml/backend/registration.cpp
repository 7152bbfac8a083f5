// Where the CPU back end is linked in, as it is by default, llama-server and its kin never read GGML_BACKEND_PATH. With
// this library in LD_PRELOAD, their call of llama_backend_init comes here first.
#include <dlfcn.h>

#include "../library.h"

extern "C" [[gnu::visibility("default")]] void llama_backend_init() {
  // A caller that was itself loaded with RTLD_LOCAL has its own llama.cpp, which is not among the next libraries.
  using headwise::ggml::Library;
  const bool is_global = dlsym(RTLD_NEXT, "llama_backend_init") != nullptr;
  Library library = is_global ? Library::next() : Library(__builtin_return_address(0));
  auto* const initialize = library.find<void()>("llama_backend_init");
  auto* const load = library.find<void*(const char*)>("ggml_backend_load");
  if (initialize != nullptr) initialize();
  static const char anchor = 0;
  Dl_info self{};
  if (load != nullptr && dladdr(&anchor, &self) != 0) load(self.dli_fname);
}
