#pragma once

#include "arguments.h"
#include "models/runtime/samples.h"
#include "threads.h"
#include "turns.h"

namespace headwise::python {

/// A model that any Python thread may use. Calls take turns, and a callback may call it again.
class BoundModel {
 public:
  explicit BoundModel(runtime::State state) : state_(std::move(state)) {}

  /// Calls `action(state, context)` without the GIL.
  template <class Action>
  auto use(const Action& action) {
    turns_.recover_from_fork();
    return run_released(false, [&](Context context) {
      const Turns::Turn turn(turns_, !std::is_invocable_v<Action, const runtime::State&, Context>, context);
      if (threads_ > 0) context.threads = threads_;
      return action(state_, context);
    });
  }

  /// For running several models at once. 0 follows the process's setting.
  void set_threads(int threads) { threads_ = threads; }

  /// It never changes, so it needs no lock.
  [[nodiscard]] const language::Graph& graph() const { return state_.graph; }

 private:
  runtime::State state_;
  Turns turns_;
  std::atomic<int> threads_ = 0;
};

/// Each is an array, or what `encode_texts` made.
[[nodiscard]] runtime::Dataset to_data(const nb::dict& arrays, Arguments& arguments);

/// A NumPy array that owns the values.
[[nodiscard]] nb::object to_numpy(Array array);

/// A function that takes the GIL and calls `callback`, or an empty one for None.
template <class... Parameters>
[[nodiscard]] std::function<void(Parameters...)> with_gil(nb::handle callback) {
  if (callback.is_none()) return {};
  return [callback](Parameters... parameters) { run_in_python([&] { callback(parameters...); }); };
}

void bind_heads(nb::class_<BoundModel>& type);

[[nodiscard]] nb::dict summarize(const language::Graph& graph);

}  // namespace headwise::python
