#include "guarded_page.h"

#include <new>

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace headwise::test {

#if defined(_WIN32)
GuardedPage::GuardedPage()
    : memory_(static_cast<std::byte*>(VirtualAlloc(nullptr, 2 * size, MEM_RESERVE, PAGE_NOACCESS))) {
  if (memory_ == nullptr || VirtualAlloc(memory_, size, MEM_COMMIT, PAGE_READWRITE) == nullptr) throw std::bad_alloc();
}

GuardedPage::~GuardedPage() { VirtualFree(memory_, 0, MEM_RELEASE); }
#else
GuardedPage::GuardedPage()
    : memory_(static_cast<std::byte*>(mmap(nullptr, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (mprotect(memory_, size, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

GuardedPage::~GuardedPage() { munmap(memory_, 2 * size); }
#endif

}  // namespace headwise::test
