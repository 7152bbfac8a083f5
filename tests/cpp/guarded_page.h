#pragma once

#include <cstddef>

namespace headwise::test {

/// Zeros, followed by memory that ends the process if it is read.
class GuardedPage {
 public:
  GuardedPage();
  GuardedPage(const GuardedPage&) = delete;
  GuardedPage& operator=(const GuardedPage&) = delete;
  ~GuardedPage();

  [[nodiscard]] std::byte* end() const { return memory_ + size; }

 private:
  /// A multiple of every system's page.
  static constexpr std::size_t size = 1 << 16;
  std::byte* memory_;
};

}  // namespace headwise::test
