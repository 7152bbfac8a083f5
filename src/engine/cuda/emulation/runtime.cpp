#include "engine/cuda/runtime.h"

#include <algorithm>

namespace headwise::cuda {

const char* unsupported_reason(int /*device*/) { return nullptr; }
int current_device() { return 0; }
void* current_context() { return nullptr; }
void restore_context(void* /*context*/) {}
bool select_device(int device) { return device == 0; }

// So few that small cases run both with split keys and without.
int multiprocessors() { return 2; }

void queue_zeros(std::byte* memory, std::size_t bytes, void* /*stream*/) { std::fill_n(memory, bytes, std::byte{0}); }

}  // namespace headwise::cuda
