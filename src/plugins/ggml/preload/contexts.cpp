// Each context of llama.cpp starts a CPU back end of its own, and hands its graphs to a scheduler that lists it.
#include "contexts.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "../library.h"
#include "rebind.h"

namespace headwise::ggml {
namespace {

struct Originals {
  void* (*start_backend)(int type, const char* parameters);
  int (*compute)(void* scheduler, void* graph);
  int (*backend_count)(void* scheduler);
  void* (*backend_of)(void* scheduler, int index);
};

constinit Originals originals{};
constinit std::atomic<bool> serves_new_contexts = true;
constinit std::mutex served_mutex;
/// An address is decided again whenever a new back end gets it. Never destroyed: threads may compute during the exit.
constinit std::map<const void*, bool>* served_backends = nullptr;
/// Whether the contexts from before `follow_contexts` are served, as they are if this library was preloaded.
constinit bool serves_earlier_contexts = false;
/// Absent for a graph that is not libllama's, such as a vision encoder's.
thread_local std::optional<bool> is_context_served;

void* start_backend(int type, const char* parameters) {
  void* backend = originals.start_backend(type, parameters);
  const std::scoped_lock lock(served_mutex);
  (*served_backends)[backend] = serves_new_contexts;
  return backend;
}

int compute_graph(void* scheduler, void* graph) {
  {
    const void* cpu = originals.backend_of(scheduler, originals.backend_count(scheduler) - 1);  // It is always last.
    const std::scoped_lock lock(served_mutex);
    const auto found = served_backends->find(cpu);
    is_context_served = found != served_backends->end() ? found->second : serves_earlier_contexts;
  }
  const int status = originals.compute(scheduler, graph);
  is_context_served.reset();
  return status;
}

}  // namespace

bool is_graph_served() { return is_context_served.value_or(serves_new_contexts); }

void serve_new_contexts(bool is_on) { serves_new_contexts = is_on; }

bool follow_contexts(const void* llama, bool is_preloaded) {
  constexpr const char* start_symbol = "ggml_backend_init_by_type";
  constexpr const char* compute_symbol = "ggml_backend_sched_graph_compute_async";
  if (served_backends == nullptr) {
    Library library(llama);
    originals = {library.find<void*(int, const char*)>(start_symbol), library.find<int(void*, void*)>(compute_symbol),
                 library.find<int(void*)>("ggml_backend_sched_get_n_backends"),
                 library.find<void*(void*, int)>("ggml_backend_sched_get_backend")};
    if (!library.is_complete()) return false;
    served_backends = new std::map<const void*, bool>;
    serves_earlier_contexts = is_preloaded;
  }
  return rebind(start_symbol, reinterpret_cast<void*>(start_backend), llama) > 0 &&
         rebind(compute_symbol, reinterpret_cast<void*>(compute_graph), llama) > 0;
}

}  // namespace headwise::ggml
