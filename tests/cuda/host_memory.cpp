#include <algorithm>

#include "kernel_memory.h"

void headwise::test::share_memory_with_kernels() {}

void headwise::test::wait_for_kernels() {}

std::byte* headwise::test::allocate_on_device(std::size_t bytes) { return new std::byte[bytes]; }

void headwise::test::free_on_device(std::byte* memory) { delete[] memory; }

void headwise::test::copy_between(std::byte* destination, const std::byte* source, std::size_t bytes) {
  std::copy_n(source, bytes, destination);
}
