#include <cuda_runtime.h>

#include <memory_resource>
#include <stdexcept>

#include "kernel_memory.h"

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class ManagedMemory : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t) override {
    void* memory = nullptr;
    check(cudaMallocManaged(&memory, bytes));
    return memory;
  }

  void do_deallocate(void* memory, std::size_t, std::size_t) override { cudaFree(memory); }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

void headwise::test::share_memory_with_kernels() {
  static ManagedMemory memory;
  std::pmr::set_default_resource(&memory);
}

void headwise::test::wait_for_kernels() { check(cudaDeviceSynchronize()); }

std::byte* headwise::test::allocate_on_device(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return static_cast<std::byte*>(memory);
}

void headwise::test::free_on_device(std::byte* memory) { cudaFree(memory); }

void headwise::test::copy_between(std::byte* destination, const std::byte* source, std::size_t bytes) {
  check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault));
}
