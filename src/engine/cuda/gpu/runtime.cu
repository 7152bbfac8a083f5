#include "engine/cuda/runtime.h"

#include <stdexcept>
#include <string>

#include "primitives.h"

namespace headwise::cuda {
namespace {

__global__ void probe() {}

/// Found through the runtime, so that the library loads without a driver. Null if there is none.
template <class Function>
Function* in_driver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return status == cudaSuccess ? reinterpret_cast<Function*>(function) : nullptr;
}

}  // namespace

void ptx::check(cudaError_t status) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

const char* unsupported_reason(int device) {
  int former = 0;
  cudaError_t status = cudaGetDevice(&former);
  void* const context = status == cudaSuccess ? current_context() : nullptr;
  if (status == cudaSuccess) status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    cudaFuncAttributes attributes{};
    status = cudaFuncGetAttributes(&attributes, probe);
    if (former != device) restore_context(context);
  }
  (void)cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

int current_device() {
  int device = 0;
  ptx::check(cudaGetDevice(&device));
  return device;
}

void* current_context() {
  static const auto get = in_driver<int(void**)>("cuCtxGetCurrent");
  void* context = nullptr;
  return get != nullptr && get(&context) == 0 ? context : nullptr;
}

void restore_context(void* context) {
  static const auto set = in_driver<int(void*)>("cuCtxSetCurrent");
  if (set != nullptr) set(context);
}

bool select_device(int device) {
  (void)cudaSetDevice(device);
  return cudaGetLastError() == cudaSuccess;
}

int multiprocessors() {
  int count = 0;
  ptx::check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()));
  return count;
}

void queue_zeros(std::byte* memory, std::size_t bytes, void* stream) {
  ptx::check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream)));
}

}  // namespace headwise::cuda
