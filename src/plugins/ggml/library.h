#pragma once

#include <dlfcn.h>

namespace headwise::ggml {

/// A loaded library, with those that it depends on.
class Library {
 public:
  explicit Library(const void* address) {
    Dl_info info{};
    if (dladdr(address, &info) != 0) handle_ = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  }

  /// Those that the process searches after this one.
  static Library next() {
    Library libraries(nullptr);
    libraries.handle_ = RTLD_NEXT;
    return libraries;
  }

  /// Whether `address` lies in this plug-in.
  [[nodiscard]] static bool is_ours(const void* address) {
    static const char anchor = 0;
    Dl_info ours{};
    Dl_info its{};
    return dladdr(&anchor, &ours) != 0 && dladdr(address, &its) != 0 && ours.dli_fbase == its.dli_fbase;
  }

  template <class Function>
  Function* find(const char* name) {
    void* symbol = handle_ == nullptr ? nullptr : dlsym(handle_, name);
    is_complete_ &= symbol != nullptr;
    return reinterpret_cast<Function*>(symbol);
  }

  /// Whether everything asked for was there.
  [[nodiscard]] bool is_complete() const { return is_complete_; }

 private:
  void* handle_ = nullptr;
  bool is_complete_ = true;
};

}  // namespace headwise::ggml
