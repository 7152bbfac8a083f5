// Which graphs are served. Preloaded, all are. Under `headwise.llama_cpp`, those of the contexts made while it was on.
#pragma once

namespace headwise::ggml {

/// Of the graph that this thread has handed to ggml, and so leads.
[[nodiscard]] bool is_graph_served();

/// Notes from now on, for each context of the libllama that holds `llama`, whether it was made while `is_on`. False
/// if its calls cannot be followed.
[[nodiscard]] bool follow_contexts(const void* llama, bool is_preloaded);

void serve_new_contexts(bool is_on);

}  // namespace headwise::ggml
