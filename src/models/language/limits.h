// What a .neural file may ask for. docs/language.md states these too.
#pragma once

#include <cstddef>

#include "engine/core/integer.h"

namespace headwise::language {

inline constexpr Index max_file_bytes = Index{1} << 20;
inline constexpr Index max_token_bytes = 1024;
/// Of brackets, and separately of blocks and macro calls.
inline constexpr int max_nesting = 64;
inline constexpr Index max_layers = 10'000;
/// Blocks, calls and values visited while macros expand. It stops growth that yields no layers.
inline constexpr Index max_expansion_steps = 500'000;
inline constexpr std::size_t max_inputs = 16;
inline constexpr std::size_t max_axes = 5;
inline constexpr Index max_size = Index{1} << 24;
inline constexpr Index max_parameters = 1'000'000'000;
/// The outputs of all layers, for one sample.
inline constexpr Index max_activations = 2'000'000'000;
inline constexpr double max_class_weight = 1e9;

}  // namespace headwise::language
