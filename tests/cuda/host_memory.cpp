#include "kernel_memory.h"

void headwise::test::share_memory_with_kernels() {}

void headwise::test::wait_for_kernels() {}
