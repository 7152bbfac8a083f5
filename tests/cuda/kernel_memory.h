#pragma once

#include <cstddef>

namespace headwise::test {

/// From now on, polymorphic allocators give memory that both the host and the kernels can use.
void share_memory_with_kernels();

void wait_for_kernels();

/// Memory that only the kernels can use.
std::byte* allocate_on_device(std::size_t bytes);
void free_on_device(std::byte* memory);
void copy_between(std::byte* destination, const std::byte* source, std::size_t bytes);

}  // namespace headwise::test
