#pragma once

#include "arguments.h"
#include "models/runtime/inference.h"
#include "models/store/json.h"
#include "threads.h"
#include "turns.h"

/// A result in JSON reaches Python as dictionaries and lists.
template <>
struct nb::detail::type_caster<headwise::store::Json> {
  static constexpr auto Name = const_name("object");  // NOLINT(readability-identifier-naming): nanobind's name

  static handle from_cpp(const headwise::store::Json& json, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    return module_::import_("json").attr("loads")(json.dump().c_str()).release();
  }
};

namespace headwise::python {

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

/// A model that any Python thread may use. Calls take turns, and a callback may call it again.
class BoundModel {
 public:
  explicit BoundModel(runtime::State state) : state_(std::move(state)) {}

  /// Calls `action(state, given..., context)` without the GIL.
  template <class Action, class... Given>
  auto use(const Action& action, const Given&... given) {
    turns_.recover_from_fork();
    return run_released(false, [&](Context context) {
      const Turns::Turn turn(turns_, !std::is_invocable_v<Action, const runtime::State&, Given..., Context>, context);
      if (threads_ > 0) context.threads = threads_;
      return action(state_, given..., context);
    });
  }

  /// Calls `action(state, samples, given..., context, progress)` in the same way, on the samples in `arrays`.
  template <class Action, class... Given>
  auto use_on(const nb::dict& arrays, runtime::Labels labels, nb::handle progress, const Action& action,
              Given... given) {
    Arguments arguments;
    const runtime::Dataset data = to_data(arrays, arguments);
    const runtime::Progress report = with_gil<Index, Index>(progress);
    return use([&](const runtime::State& state, const Context& context) {
      return action(state, runtime::Samples(state, data, labels, context), given..., context, report);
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

void bind_heads(nb::class_<BoundModel>& type);

[[nodiscard]] store::Json::Object summarize(const language::Graph& graph);

}  // namespace headwise::python
