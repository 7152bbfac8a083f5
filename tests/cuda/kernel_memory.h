#pragma once

namespace headwise::test {

/// From now on, polymorphic allocators give memory that both the host and the kernels can use.
void share_memory_with_kernels();

void wait_for_kernels();

}  // namespace headwise::test
