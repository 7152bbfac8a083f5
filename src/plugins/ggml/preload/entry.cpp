// libggml-cpu calls its own fused attention through its symbol table, so a preloaded library can take its place. This
// one lands in every child process too. It runs nothing until a ggml calls it.
#include <atomic>
#include <exception>

#include "../operation.h"
#include "../report.h"
#include "contexts.h"
#include "cpu_library.h"
#include "crew.h"
#include "rebind.h"

namespace headwise::ggml {
namespace {

constinit std::atomic<bool> has_met_attention = false;

/// The leader alone decides, since ggml's own function waits for all the threads, and so they must make one choice.
bool try_to_compute(CpuLibrary& library, const Threads& threads, const Tensor& operation, Crew& crew) noexcept try {
  if (!is_graph_served() || library.wants_reference(threads)) return false;
  if (const char* reason = library.reason_to_decline(operation)) {
    say("ggml keeps attention with ", reason);
    return false;
  }
  if (attend(operation, crew.context()) != HEADWISE_OK) {
    say("ggml keeps attention on which Headwise failed: ", headwise_error_message());
    return false;
  }
  count_call();
  return true;
} catch (const std::exception& error) {
  say("ggml keeps attention on which Headwise failed: ", error.what());
  return false;
}

bool take_part(CpuLibrary& library, const Threads& threads, const Tensor& operation) {
  constexpr int max_threads = 1024;
  if (threads.count > max_threads) return false;
  if (threads.index > 0) return Crew::follow(&operation, threads.index);
  Crew& crew = Crew::lead(&operation, threads.count);
  const bool is_computed = try_to_compute(library, threads, operation, crew);
  crew.dismiss(is_computed);
  return is_computed;
}

}  // namespace
}  // namespace headwise::ggml

using namespace headwise::ggml;

extern "C" [[gnu::visibility("default")]] void ggml_compute_forward_flash_attn_ext(void* threads, void* operation,
                                                                                   void* third, void* fourth,
                                                                                   void* fifth, void* sixth) {
  if (!has_met_attention.load(std::memory_order_relaxed)) has_met_attention = true;
  CpuLibrary& library = CpuLibrary::of(__builtin_return_address(0), attention_symbol);
  if (library.accepts(threads, operation) &&
      take_part(library, *static_cast<const Threads*>(threads), *static_cast<const Tensor*>(operation))) {
    return;
  }
  library.original()(threads, operation, third, fourth, fifth, sixth);
}

/// It is only watched. A program that keeps coming here, and never to the function above, has fused attention off.
extern "C" [[gnu::visibility("default")]] void ggml_compute_forward_soft_max(void* threads, void* operation,
                                                                             void* third, void* fourth, void* fifth,
                                                                             void* sixth) {
  constexpr int patience = 50;
  static std::atomic<int> calls = 0;
  const bool may_be_idle = !has_met_attention && calls < patience;
  if (may_be_idle && calls.fetch_add(1) + 1 == patience && is_graph_served()) {
    say("idle: fused attention is off. Turn it on with OLLAMA_FLASH_ATTENTION=1, -fa on, or flash_attn=True");
  }
  const CpuLibrary& library = CpuLibrary::of(__builtin_return_address(0), "ggml_compute_forward_soft_max");
  library.original()(threads, operation, third, fourth, fifth, sixth);
}

/// Reaches a libllama that is loaded already, and the ggml behind it. `llama` is any address in it. False if it cannot.
/// One thread at a time may call this.
extern "C" [[gnu::visibility("default")]] bool headwise_ggml_attach(const void* llama, bool is_preloaded) {
  return follow_contexts(llama, is_preloaded) &&
         rebind(attention_symbol, reinterpret_cast<void*>(ggml_compute_forward_flash_attn_ext), nullptr) > 0;
}

extern "C" [[gnu::visibility("default")]] void headwise_ggml_serve_new_contexts(bool is_on) {
  serve_new_contexts(is_on);
}
