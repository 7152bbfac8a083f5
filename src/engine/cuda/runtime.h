// What the host asks of the device. gpu/ answers with the CUDA runtime, and emulation/ without it.
#pragma once

#include <cstddef>
#include <optional>

namespace headwise::cuda {

/// Makes a device current, and then puts the thread's former context back. To select the former device instead would
/// create a context on it, of several hundred megabytes, and a thread that has none counts as being on device 0.
class DeviceScope {
 public:
  explicit DeviceScope(std::optional<int> device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  std::optional<void*> former_;
};

[[nodiscard]] const char* unsupported_reason(int device);

[[nodiscard]] int current_device();

/// Null if the thread has none.
[[nodiscard]] void* current_context();
void restore_context(void* context);

/// False if the device cannot be used.
[[nodiscard]] bool select_device(int device);

[[nodiscard]] int multiprocessors();

void queue_zeros(std::byte* memory, std::size_t bytes, void* stream);

}  // namespace headwise::cuda
