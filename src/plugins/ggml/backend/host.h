// The ggml that loaded this back end. A process may hold several, so nothing is linked: each function is looked up.
#pragma once

#include <string>

#include "ggml-backend-impl.h"

namespace headwise::ggml {

struct Host {
  decltype(&ggml_graph_n_nodes) graph_n_nodes = nullptr;
  decltype(&ggml_graph_node) graph_node = nullptr;
  decltype(&ggml_backend_cpu_buffer_type) cpu_buffer_type = nullptr;
  decltype(&ggml_backend_buft_is_host) buft_is_host = nullptr;
  /// From the OpenMP that the CPU back end runs on, whose idle threads spin. Null if it has threads of its own.
  void (*parallel)(void (*work)(void*), void* argument, unsigned threads, unsigned flags) = nullptr;
};

[[nodiscard]] const Host& host();

/// Fills in `host()` from the library that holds the address `caller`. Returns why it cannot be served, or "".
[[nodiscard]] std::string find_host(const void* caller);

}  // namespace headwise::ggml
