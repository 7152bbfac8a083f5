#pragma once

#include "block.h"

namespace headwise::ort {

/// Computes a block with the bias that its thresholds and tables describe, and skips the keys that this hides.
void attend_masked(const Block& block);

}  // namespace headwise::ort
