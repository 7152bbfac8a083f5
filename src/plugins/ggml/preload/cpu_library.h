// A ggml library that has called the function which Headwise replaces. A process may hold several, of different ages.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "trial.h"

namespace headwise::ggml {

class CpuLibrary {
 public:
  /// The one that holds the address `caller`, from which `symbol` was called. It is checked when it is first met, and
  /// then stays loaded.
  [[nodiscard]] static CpuLibrary& of(const void* caller, const char* symbol);

  /// ggml's own function of that name.
  [[nodiscard]] AttentionFunction* original() const { return original_; }

  /// Whether a call is Headwise's to decide on, and its arguments can be read. All of its threads get the same answer.
  [[nodiscard]] bool accepts(const void* threads, const void* operation);

  [[nodiscard]] bool wants_reference(const Threads& threads) const {
    return ggml_.has_reference_mode && threads.wants_reference != 0;
  }

  /// Why ggml must keep this operation, or null. The first one with new features has those tried.
  [[nodiscard]] const char* reason_to_decline(const Tensor& operation);

 private:
  enum class Verdict : std::uint8_t { untried, same, different };

  CpuLibrary(const void* caller, const char* symbol, Library library);

  /// Why the library cannot be served at all, or "".
  std::string check();
  /// Whether the results agree. `calls_` then has what ggml's threads passed.
  bool run_trial(Trial& trial, int threads);

  const void* caller_;
  const char* symbol_;
  CpuLibrary* next_ = nullptr;
  Interface ggml_;
  AttentionFunction* original_;
  std::mutex trial_mutex_;
  std::atomic<Verdict> whole_ = Verdict::untried;
  std::array<std::atomic<Verdict>, feature_sets> verdicts_{};
  std::atomic<const void*> operation_on_trial_ = nullptr;
  /// How often the trial's threads passed each index and count, as [2·(count − 1) + index], and then anything else.
  std::array<std::atomic<int>, 5> calls_{};
};

}  // namespace headwise::ggml
