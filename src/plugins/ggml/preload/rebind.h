// Does for libraries that are already loaded what LD_PRELOAD would have done.
#pragma once

namespace headwise::ggml {

/// Makes calls of `symbol` go to `function`: those of the library that holds the address `within`, or with null those
/// of all. Returns the number of entries in their global offset tables that now do.
int rebind(const char* symbol, void* function, const void* within);

}  // namespace headwise::ggml
