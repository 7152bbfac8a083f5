#include "threads.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <thread>

#include "engine/platform/platform.h"

namespace headwise::python {
namespace {

/// PyTorch's own threads, through its stable C functions. After one of its operations they are still spinning, and
/// would compete with a second pool.
struct TorchExecutor final : Executor {
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* argument);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain, Body body,
                                       void* argument);
  using GetThreads = std::int32_t (*)(std::uint32_t* threads);

  /// Null until headwise.torch has been imported.
  ParallelFor parallel_for = nullptr;
  GetThreads get_threads = nullptr;

  [[nodiscard]] int threads() const override {
    std::uint32_t count = 1;
    get_threads(&count);
    return static_cast<int>(count);
  }

  void run(int workers, Work work, void* argument) override {
    auto call = [work, argument] { work(argument); };
    const Body body = [](std::int64_t, std::int64_t, void* erased) { (*static_cast<decltype(call)*>(erased))(); };
    if (parallel_for(0, workers, 1, body, &call) != 0) call();
  }
};

TorchExecutor torch_executor;
bool threads_were_chosen = false;
// OpenMP hangs in a child if its parent has used it.
bool is_forked_child = false;
unsigned long main_thread = 0;

bool signal_handler_raised() {
  bool raised = false;
  run_in_python([&] { raised = PyErr_CheckSignals() != 0; });
  return raised;
}

thread_local PyThreadState* released_state = nullptr;

// PyTorch aborts if the interpreter ends while a daemon thread is inside it, if only to allocate our result. So at
// exit such threads get a moment to reach our kernels, and stay there. That is not for good: a later exit handler may
// wait for one.
using Clock = std::chrono::steady_clock;
std::atomic<bool> has_other_torch_callers = false;
std::atomic<Clock::rep> held_until = 0;

void hold_other_threads() {
  if (!has_other_torch_callers) return;
  held_until = (Clock::now() + std::chrono::seconds(2)).time_since_epoch().count();
  const GilChange released(GilChange::release);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

[[gnu::noinline]] void change_gil(bool releases) {
  if (releases) {
    released_state = PyEval_SaveThread();
    return;
  }
  if (held_until != 0 && PyThread_get_thread_ident() != main_thread)
    std::this_thread::sleep_until(Clock::time_point(Clock::duration(held_until.load())));
  StopIfUnwound guard;
  PyEval_RestoreThread(released_state);
  guard.note_return();
}

}  // namespace

StopIfUnwound::~StopIfUnwound() {
  while (!has_returned_ && std::uncaught_exceptions() == exceptions_)
    std::this_thread::sleep_for(std::chrono::hours(1));
}

GilChange::GilChange(Kind kind) : kind_(kind) { change_gil(kind == release); }

GilChange::~GilChange() { change_gil(kind_ != release); }

Context make_context(bool for_torch) {
  Context context{.threads = threads_were_chosen ? num_threads() : 0};
  if (for_torch && torch_executor.parallel_for != nullptr && context.threads <= torch_executor.threads()) {
    if (!is_forked_child) context.executor = &torch_executor;
    if (context.threads == 0) context.threads = std::min(torch_executor.threads(), max_threads);
  }
  // Only the main thread runs signal handlers.
  if (PyThread_get_thread_ident() == main_thread) {
    context.interrupted = signal_handler_raised;
  } else if (for_torch) {
    has_other_torch_callers = true;
  }
  return context;
}

void bind_threads(nb::module_& module) {
  main_thread = nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  platform::after_fork_in_child([] {
    is_forked_child = true;
    main_thread = PyThread_get_thread_ident();
  });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(hold_other_threads));
  module.def("use_torch_threads", [](std::uintptr_t parallel_for, std::uintptr_t get_threads) {
    // NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives addresses as integers
    torch_executor.parallel_for = reinterpret_cast<TorchExecutor::ParallelFor>(parallel_for);
    torch_executor.get_threads = reinterpret_cast<TorchExecutor::GetThreads>(get_threads);
    // NOLINTEND(performance-no-int-to-ptr)
  });
  module.def("set_num_threads", [](int threads) {
    set_num_threads(threads);
    threads_were_chosen = true;
  });
  module.def("get_num_threads", num_threads);
  module.attr("MAX_THREADS") = max_threads;
}

}  // namespace headwise::python
