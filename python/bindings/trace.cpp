// A layer's steps one by one, for the worksheet.
#include "engine/reference/reference.h"

#include "arguments.h"
#include "engine/core/fail.h"
#include "engine/layer/rotary.h"

namespace headwise::python {
namespace {

using namespace nb::literals;

void project(nb::handle x, nb::handle weight, nb::handle bias, nb::handle result) {
  Arguments arguments;
  const std::optional<TensorView> shift = arguments.optional_input(bias, "bias");
  reference::project(arguments.input(x, "x"), arguments.input(weight, "weight"), shift ? &*shift : nullptr,
                     arguments.result(result, "result"));
}

void rotate(nb::handle matrix, Index head_size) {
  Arguments arguments;
  const MutableTensorView tokens = arguments.result(matrix, "tokens");
  if (tokens.dtype != DType::float64 || tokens.shape.rank() != 2 ||
      tokens.strides != contiguous_strides(tokens.shape) || head_size < 1 || head_size > max_head_size ||
      tokens.shape[1] % head_size != 0) {
    fail("tokens has shape ", tokens.shape, "; expected a contiguous float64 matrix of heads of size ", head_size);
  }
  const Context context{.threads = 1};
  Team team(context);
  headwise::rotate(tokens, head_size, {}, [](Index) { return Index{0}; }, Rotation::forward, team);
}

void trace(nb::handle q, nb::handle k, const nb::tuple& options, nb::handle steps) {
  Arguments arguments;
  const Call call = arguments.call(q, k, nb::none(), arguments.options(options));
  reference::trace(call.problem(), arguments.result(steps, "steps"));
}

}  // namespace

void bind_trace(nb::module_& module) {
  module.def("project", project, "x"_a, "weight"_a, "bias"_a.none(), "result"_a);
  module.def("rotate", rotate);
  module.def("trace", trace);
}

}  // namespace headwise::python
