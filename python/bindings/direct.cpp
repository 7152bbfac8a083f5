// A plain eager call on PyTorch tensors, from its checks to its results. In Python, or through the dispatcher, the
// same steps take longer than a small call's arithmetic.
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstdlib>

#include "arguments.h"
#include "engine/attention/run.h"
#include "engine/core/element.h"
#include "threads.h"

namespace headwise::python {
namespace {

using namespace nb::literals;

/// Set once, and never released.
struct Torch {
  nb::handle empty_like, empty_in_layout_of, float32;
  nb::handle requires_grad, new_empty;
} torch;

/// Read at each call, which takes a twentieth of the time that it would in Python.
bool is_fallback_forced() {
  const char* setting = std::getenv("HEADWISE_FORCE_FALLBACK");
  return setting != nullptr && *setting != '\0' && std::string_view(setting) != "0";
}

bool is_scalar(nb::handle option) {
  return option.is_none() || PyLong_Check(option.ptr()) || PyFloat_Check(option.ptr()) || PyUnicode_Check(option.ptr());
}

bool requires_grad(nb::handle tensor) { return tensor.attr(torch.requires_grad).is(Py_True); }

/// The facts that Python chooses a route by: whether every array is a plain tensor, whether any is among the options,
/// and whether any needs a gradient. Python would take a microsecond to find them.
std::tuple<bool, bool, bool> describe_call(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options,
                                           bool is_grad_enabled) {
  if (!is_plain_tensor(q) || !is_plain_tensor(k) || !is_plain_tensor(v)) return {};
  bool has_arrays = false;
  bool needs_gradient = is_grad_enabled && (requires_grad(q) || requires_grad(k) || requires_grad(v));
  for (const nb::handle option : options) {
    if (is_scalar(option)) continue;
    if (!is_plain_tensor(option)) return {};
    has_arrays = true;
    needs_gradient = needs_gradient || (is_grad_enabled && requires_grad(option));
  }
  return {true, has_arrays, needs_gradient};
}

/// A new tensor of `shape`, with its axes in the order that `like` has them in memory. `view` is that of `like`.
nb::object empty_in_layout_of(nb::handle like, const TensorView& view, const Dims& shape) {
  return shape == view.shape && view.strides[-1] == 1 ? torch.empty_like(like)
                                                      : torch.empty_in_layout_of(like, to_tuple(shape));
}

/// The output, or with `want_statistics` that and those. The call is not ragged.
nb::object attend_directly(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options, bool want_statistics) {
  Arguments arguments;
  const AllOptions all = arguments.options(options);
  const TensorView queries = arguments.input(q, "q");
  const TensorView keys = arguments.rows(k, "k", all.key_kind);
  const TensorView values = arguments.rows(v, "v", all.value_kind);
  const Call call(queries, keys, &values, all);

  Dims shape = call.output_shape();
  nb::object results = empty_in_layout_of(q, queries, shape);
  Outputs outputs{.output = view_of_new(results, queries.dtype)};
  if (want_statistics) {
    shape[-1] = 2;
    const DType type = compute_type(queries.dtype);
    const nb::object statistics = type == queries.dtype
                                      ? q.attr(torch.new_empty)(to_tuple(shape))
                                      : q.attr(torch.new_empty)(to_tuple(shape), "dtype"_a = torch.float32);
    outputs.statistics = view_of_new(statistics, type);
    results = nb::make_tuple(results, statistics);
  }
  run_released(true, [&](const Context& context) { run_forward(call, outputs, context); });
  ++call_counts.forward;
  return results;
}

/// What autograd's node returns: the gradients of q, k and v that are wanted, and none for the options.
nb::object differentiate_directly(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options, nb::handle output,
                                  nb::handle statistics, nb::handle output_gradient, const nb::tuple& wanted) {
  Arguments arguments;
  const AllOptions all = arguments.options(options);
  const TensorView views[] = {arguments.input(q, "q"), arguments.rows(k, "k", all.key_kind),
                              arguments.rows(v, "v", all.value_kind)};
  const Call call(views[0], views[1], &views[2], all);
  const Upstream upstream = arguments.upstream(output, statistics, output_gradient, nb::none());

  nb::object results[] = {nb::none(), nb::none(), nb::none()};
  const auto gradient_of = [&](nb::handle input, std::size_t index) -> std::optional<MutableTensorView> {
    if (!wanted[index].is(Py_True)) return {};
    results[index] = empty_in_layout_of(input, views[index], views[index].shape);
    return view_of_new(results[index], views[index].dtype);
  };
  const Gradients gradients{gradient_of(q, 0), gradient_of(k, 1), gradient_of(v, 2)};
  run_released(true, [&](const Context& context) { run_backward(call, upstream, gradients, context); });
  ++call_counts.backward;
  return nb::make_tuple(results[0], results[1], results[2], nb::none());
}

}  // namespace

void bind_direct(nb::module_& module) {
  module.def("prepare_direct_calls", [](nb::handle package, nb::object empty_in_layout_of) {
    torch = {.empty_like = nb::getattr(package, "empty_like").release(),
             .empty_in_layout_of = empty_in_layout_of.release(),
             .float32 = nb::getattr(package, "float32").release(),
             .requires_grad = interned("requires_grad"),
             .new_empty = interned("new_empty")};
  });
  module.def("is_fallback_forced", is_fallback_forced);
  module.def("are_plain", [](const nb::args& tensors) {
    // NOLINTNEXTLINE(modernize-use-ranges): nanobind's iterators do not make a range
    return std::all_of(tensors.begin(), tensors.end(), is_plain_tensor);
  });
  module.def("describe_call", describe_call, "q"_a.none(), "k"_a.none(), "v"_a.none(), "options"_a,
             "is_grad_enabled"_a);
  module.def("attend_directly", attend_directly);
  module.def("differentiate_directly", differentiate_directly);
}

}  // namespace headwise::python
