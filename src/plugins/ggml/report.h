// What the plug-in tells its user.
#pragma once

#include <string_view>

namespace headwise::ggml {

/// Writes a line to stderr, since llama.cpp's programs hide ggml's log by default. Each line comes once.
void say(std::string_view what, std::string_view detail = "") noexcept;

/// Counts an operation that Headwise has computed, and announces the first.
void count_call() noexcept;

}  // namespace headwise::ggml
