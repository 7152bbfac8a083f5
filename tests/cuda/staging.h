// Moves a call to plain device memory, where a stray read by the host faults, as it cannot in managed memory.
#pragma once

#include <map>
#include <memory>
#include <memory_resource>
#include <stdexcept>

#include "kernel_memory.h"

namespace headwise::test {

/// The default resource, with a list of what it has given out.
class Allocations final : public std::pmr::memory_resource {
 public:
  /// The start and size of the one that holds this address.
  [[nodiscard]] std::pair<std::byte*, std::size_t> around(const std::byte* address) const {
    auto found = sizes_.upper_bound(address);
    if (found == sizes_.begin() || address > std::prev(found)->first + std::prev(found)->second)
      throw std::logic_error("a tensor is not from the default resource");
    return *--found;
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return sizes_.emplace(static_cast<std::byte*>(inner_->allocate(bytes, alignment)), bytes).first->first;
  }

  void do_deallocate(void* memory, std::size_t bytes, std::size_t alignment) override {
    sizes_.erase(static_cast<std::byte*>(memory));
    inner_->deallocate(memory, bytes, alignment);
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  memory_resource* inner_ = std::pmr::get_default_resource();
  std::map<std::byte*, std::size_t, std::less<>> sizes_;
};

class Staging {
 public:
  /// With null, nothing is moved.
  explicit Staging(const Allocations* allocations) : allocations_(allocations) {}

  /// Copies the whole allocation, once, so that views of one tensor stay so.
  template <class T>
  T* moved(T* pointer) {
    if (allocations_ == nullptr || pointer == nullptr) return pointer;
    const auto* address = reinterpret_cast<const std::byte*>(pointer);
    const auto [start, bytes] = allocations_->around(address);
    Copy& copy = copies_.try_emplace(start, nullptr, free_on_device).first->second;
    if (!copy) {
      copy.reset(allocate_on_device(bytes));
      copy_between(copy.get(), start, bytes);
    }
    return reinterpret_cast<T*>(copy.get() + (address - start));
  }

  void copy_back() const {
    for (const auto& [start, copy] : copies_) copy_between(start, copy.get(), allocations_->around(start).second);
  }

 private:
  using Copy = std::unique_ptr<std::byte, void (*)(std::byte*)>;

  const Allocations* allocations_;
  std::map<std::byte*, Copy> copies_;
};

}  // namespace headwise::test
