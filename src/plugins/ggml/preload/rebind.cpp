#include "rebind.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
namespace headwise::ggml {
namespace {

struct Request {
  std::string_view symbol;
  void* function;
  std::uintptr_t within;
  int count = 0;
};

class LoadedObject {
 public:
  explicit LoadedObject(const dl_phdr_info& info) : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  [[nodiscard]] bool holds(std::uintptr_t address) const {
    return std::ranges::any_of(segments_, [&](const Elf64_Phdr& segment) {
      return segment.p_type == PT_LOAD && address - base_ - segment.p_vaddr < segment.p_memsz;
    });
  }

  void rebind(Request& request) const {
    const auto* symbols = table<Elf64_Sym>(DT_SYMTAB);
    const auto* names = table<char>(DT_STRTAB);
    if (symbols == nullptr || names == nullptr) return;
    for (const auto& [start, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
      for (const Elf64_Rela& entry : std::span(table<Elf64_Rela>(start), value(size) / sizeof(Elf64_Rela))) {
        const Elf64_Sym& symbol = symbols[ELF64_R_SYM(entry.r_info)];
        if (entry.r_addend != 0 || symbol.st_name == 0 || request.symbol != names + symbol.st_name) continue;
        if (write(base_ + entry.r_offset, request.function)) ++request.count;
      }
    }
  }

 private:
  /// Of the dynamic section, or 0.
  [[nodiscard]] std::uintptr_t value(int tag) const {
    for (const Elf64_Phdr& segment : segments_) {
      if (segment.p_type != PT_DYNAMIC) continue;
      for (const auto* entry = reinterpret_cast<const Elf64_Dyn*>(base_ + segment.p_vaddr); entry->d_tag != DT_NULL;
           ++entry) {
        if (entry->d_tag == tag) return entry->d_un.d_val;
      }
    }
    return 0;
  }

  /// The loader has added the base already, unless the dynamic section is read-only.
  template <class Entry>
  [[nodiscard]] const Entry* table(int tag) const {
    const std::uintptr_t address = value(tag);
    if (address == 0) return nullptr;
    return reinterpret_cast<const Entry*>(holds(address) ? address : base_ + address);
  }

  /// The loader has made the whole pages of the RELRO segment read-only.
  [[nodiscard]] bool write(std::uintptr_t address, void* function) const {
    const auto page_size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
    const auto page_of = [&](std::uintptr_t place) { return place / page_size * page_size; };
    bool is_protected = false;
    for (const Elf64_Phdr& segment : segments_) {
      const std::uintptr_t start = base_ + segment.p_vaddr;
      is_protected |=
          segment.p_type == PT_GNU_RELRO && address >= page_of(start) && address < page_of(start + segment.p_memsz);
    }
    void* page = reinterpret_cast<void*>(page_of(address));
    if (is_protected && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) return false;
    std::atomic_ref(*reinterpret_cast<void**>(address)).store(function);
    if (is_protected) mprotect(page, page_size, PROT_READ);
    return true;
  }

  std::uintptr_t base_;
  std::span<const Elf64_Phdr> segments_;
};

}  // namespace

int rebind(const char* symbol, void* function, const void* within) {
  Request request{symbol, function, reinterpret_cast<std::uintptr_t>(within)};
  const auto visit = [](dl_phdr_info* info, std::size_t, void* erased) {
    auto& own = *static_cast<Request*>(erased);
    const LoadedObject object(*info);
    if (own.within == 0 || object.holds(own.within)) object.rebind(own);
    return 0;
  };
  dl_iterate_phdr(visit, &request);
  return request.count;
}

}  // namespace headwise::ggml
// NOLINTEND(performance-no-int-to-ptr)
