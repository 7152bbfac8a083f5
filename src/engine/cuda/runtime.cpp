#include "engine/cuda/runtime.h"

#include "engine/core/fail.h"

namespace headwise::cuda {

DeviceScope::DeviceScope(std::optional<int> device) {
  if (!device || current_device() == *device) return;
  former_ = current_context();
  if (!select_device(*device)) fail("device is ", *device, ", which cannot be used");
}

DeviceScope::~DeviceScope() {
  if (former_) restore_context(*former_);
}

}  // namespace headwise::cuda
