#include "cpu_library.h"

#include <cstdlib>
#include <future>

#include "../operation.h"
#include "../report.h"

namespace headwise::ggml {
namespace {

constinit std::atomic<CpuLibrary*> libraries = nullptr;
constinit std::mutex libraries_mutex;

/// On a trial's own thread, an address near the top of its stack.
thread_local const char* trial_stack = nullptr;

/// ggml keeps the first argument in a local variable. Whatever else it may have become must not be read.
bool is_on_trial_stack(const void* argument) {
  const char here = 0;
  const auto* address = static_cast<const char*>(argument);
  return std::less<>()(&here, address) && std::less<>()(address, trial_stack);
}

}  // namespace

CpuLibrary::CpuLibrary(const void* caller, const char* symbol, Library library)
    : caller_(caller), symbol_(symbol), ggml_(library), original_(library.find<AttentionFunction>(symbol)) {
  // A program's own code may call it too, and its search then finds this library first.
  if (original_ == nullptr || Library::is_ours(reinterpret_cast<const void*>(original_)))
    original_ = Library::next().find<AttentionFunction>(symbol);
  if (original_ == nullptr) {
    say("this program has no ggml, and yet it called ", symbol);
    std::abort();  // As the loader would have, without this library.
  }
}

// Where ggml's calls are jumps, one caller's address stands for several functions.
CpuLibrary& CpuLibrary::of(const void* caller, const char* symbol) {
  const auto find = [&] {
    CpuLibrary* library = libraries.load(std::memory_order_acquire);
    while (library != nullptr && (library->caller_ != caller || library->symbol_ != symbol)) library = library->next_;
    return library;
  };
  if (CpuLibrary* known = find()) return *known;
  const std::scoped_lock lock(libraries_mutex);
  if (CpuLibrary* known = find()) return *known;
  auto* library = new CpuLibrary(caller, symbol, Library(caller));
  library->next_ = libraries;
  libraries = library;
  return *library;
}

bool CpuLibrary::accepts(const void* threads, const void* operation) {
  const bool is_trial = operation == operation_on_trial_.load(std::memory_order_acquire) && operation != nullptr;
  if (is_trial || trial_stack != nullptr) {
    std::size_t place = calls_.size() - 1;
    if (is_trial && (trial_stack == nullptr || is_on_trial_stack(threads))) {
      const auto& given = *static_cast<const Threads*>(threads);
      if (given.index >= 0 && given.index < given.count && given.count <= 2)
        place = 2 * (given.count - 1) + given.index;
    }
    ++calls_.at(place);
    return false;
  }
  if (whole_.load(std::memory_order_acquire) == Verdict::untried) {
    const std::scoped_lock lock(trial_mutex_);
    if (whole_ == Verdict::untried) {
      const std::string reason = check();
      if (!reason.empty()) say("this ggml keeps its own attention, since ", reason);
      whole_ = reason.empty() ? Verdict::same : Verdict::different;
    }
  }
  return whole_.load(std::memory_order_acquire) == Verdict::same;
}

// The first trial has one thread, whose calls are known for the trial's whatever their arguments are.
std::string CpuLibrary::check() try {
  if (std::string reason = ggml_.mismatch(); !reason.empty()) return reason;
  for (const int threads : {1, 2}) {
    Trial trial(ggml_, {.has_mask = threads == 2});
    if (trial.operation() == nullptr) return "its tensors have another layout";
    const bool agrees = run_trial(trial, threads);
    // OpenMP may be limited to one thread.
    const bool is_alone = calls_[0] == 1 && calls_[2] == 0 && calls_[3] == 0;
    const bool is_pair = threads == 2 && calls_[0] == 0 && calls_[2] == 1 && calls_[3] == 1;
    if (!(is_alone || is_pair) || calls_.back() > 0) return "its function for attention takes other arguments";
    if (!agrees) return "its results differ from Headwise's on a small case";
  }
  return "";
} catch (const std::exception& error) {
  return std::string("it could not be checked: ") + error.what();
}

bool CpuLibrary::run_trial(Trial& trial, int threads) {
  for (std::atomic<int>& count : calls_) count = 0;
  const auto run = [&] {
    const char top = 0;
    trial_stack = &top;
    operation_on_trial_ = trial.operation();
    return trial.agrees(threads);
  };
  // The trial's address may be that of the program's next operation, so it is forgotten however this ends.
  const auto forget = [](std::atomic<const void*>* operation) { *operation = nullptr; };
  const std::unique_ptr<std::atomic<const void*>, decltype(forget)> scope(&operation_on_trial_);
  return std::async(std::launch::async, run).get();
}

const char* CpuLibrary::reason_to_decline(const Tensor& operation) {
  // A fork may have put these places to other uses.
  if ((operation.src[rows_source] != nullptr && ggml_.flash_attn_ext_rows == nullptr) ||
      (operation.op_params[n_kv_max] != 0 && !ggml_.has_n_kv_max)) {
    return unknown_input;
  }
  if (const char* reason = unsupported_reason(operation)) return reason;
  const Features features = Features::of(operation);
  std::atomic<Verdict>& verdict = verdicts_.at(features.index());
  if (verdict != Verdict::same) {
    const std::scoped_lock lock(trial_mutex_);
    if (verdict == Verdict::untried) {
      verdict = Verdict::different;  // So a trial that throws is not repeated for every operation.
      Trial trial(ggml_, features);
      if (trial.operation() != nullptr && run_trial(trial, 1)) verdict = Verdict::same;
    }
  }
  return verdict == Verdict::same ? nullptr : "types or settings on which its results differ from Headwise's";
}

}  // namespace headwise::ggml
