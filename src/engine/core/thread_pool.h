#pragma once

#include "headwise/context.h"

namespace headwise {

/// The process's own pool. Callers that come at once share its threads equally, and a forked child gets a new one.
[[nodiscard]] Executor& thread_pool();

}  // namespace headwise
