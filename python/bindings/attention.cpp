#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "arguments.h"
#include "engine/attention/run.h"
#include "engine/reference/reference.h"
#include "headwise/quantize.h"
#include "threads.h"

namespace headwise::python {
namespace {

using namespace nb::literals;

/// A checked call. Python asks for its shape, allocates results of its own kind, and runs it.
class BoundCall {
 public:
  BoundCall(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options, std::optional<std::vector<Index>> rows,
            bool reference, const Block& block)
      : rows_(std::move(rows)),
        call_(checked(q, k, v, arguments_.options(options), block)),
        has_values_(!v.is_none()),
        backend_(reference ? reference::backend : cpu::backend) {}

  [[nodiscard]] nb::tuple output_shape() const {
    return to_tuple(std::visit([](const auto& call) { return call.output_shape(); }, call_));
  }

  void forward(nb::handle output, nb::handle lse, nb::handle statistics) {
    const Outputs outputs = arguments_.outputs(output, lse, statistics);
    run_released(arguments_.has_torch_tensors(), [&](const Context& context) {
      if (const auto* ragged = std::get_if<RaggedCall>(&call_)) {
        run_forward(*ragged, outputs, context);
        return;
      }
      run_forward(std::get<Call>(call_), outputs, context, backend_);
    });
    ++(has_values_ ? call_counts.forward : call_counts.weights);
  }

  void backward(nb::handle output, nb::handle statistics, nb::handle output_gradient, nb::handle lse_gradient,
                const nb::tuple& wanted) {
    const Upstream upstream = arguments_.upstream(output, statistics, output_gradient, lse_gradient);
    const Gradients gradients = arguments_.gradients(wanted);
    run_released(arguments_.has_torch_tensors(), [&](const Context& context) {
      if (const auto* ragged = std::get_if<RaggedCall>(&call_)) {
        run_backward(*ragged, upstream, gradients, context);
        return;
      }
      run_backward(std::get<Call>(call_), upstream, gradients, context, backend_);
    });
    ++call_counts.backward;
  }

  /// `arrays` has an array or None for each field of HeadStats, in order.
  void head_stats(const nb::tuple& arrays) {
    const auto at = [&](std::size_t index) { return arguments_.optional_result(arrays[index], "a statistic"); };
    HeadStats results{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9), at(10)};
    results.query_weights = arguments_.optional_input(arrays[11], "query_weights");
    results.targets = arguments_.optional_input(arrays[12], "targets");
    results.on_targets = at(13);
    run_released(arguments_.has_torch_tensors(),
                 [&](const Context& context) { run_head_stats(std::get<Call>(call_), results, context); });
  }

 private:
  std::variant<Call, RaggedCall> checked(nb::handle q, nb::handle k, nb::handle v, const AllOptions& options,
                                         const Block& block) {
    if (options.query_starts) return arguments_.ragged_call(q, k, v, options);
    return arguments_.call(q, k, v, options, rows_ ? Rows(*rows_) : std::nullopt, block);
  }

  Arguments arguments_;
  std::optional<std::vector<Index>> rows_;
  std::variant<Call, RaggedCall> call_;
  bool has_values_;
  const Backend& backend_;
};

/// Quantizes or dequantizes, as the kind belongs to the one or the other.
template <auto Convert>
void convert(nb::handle source, nb::handle destination, nb::handle kind) {
  constexpr bool quantizes = Convert == &quantize;
  const auto kind_if = [&](bool is_blocks) { return is_blocks ? std::optional(to_kind(kind)) : std::nullopt; };
  Arguments arguments;
  const TensorView from = arguments.rows(source, "x", kind_if(!quantizes));
  const MutableTensorView to = arguments.rows(destination, "the result", kind_if(quantizes), true);
  run_released(arguments.has_torch_tensors(), [&](const Context& context) { Convert(from, to, context); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<BoundCall>(module, "Call")
      .def(nb::init<nb::handle, nb::handle, nb::handle, const nb::tuple&, std::optional<std::vector<Index>>, bool,
                    const Block&>(),
           "q"_a, "k"_a, "v"_a.none(), "options"_a, "rows"_a.none() = nb::none(), "reference"_a = false,
           "block"_a = Block())
      .def_prop_ro("output_shape", &BoundCall::output_shape)
      .def("forward", &BoundCall::forward, "output"_a, "lse"_a.none(), "statistics"_a.none())
      .def("head_stats", &BoundCall::head_stats)
      .def("backward", &BoundCall::backward, "output"_a, "statistics"_a, "output_gradient"_a, "lse_gradient"_a.none(),
           "gradients"_a);
  module.def("quantize", convert<&quantize>);
  module.def("dequantize", convert<&dequantize>);
  module.def("call_counts", [] {
    return nb::make_tuple(call_counts.forward.load(), call_counts.backward.load(), call_counts.weights.load());
  });
}

}  // namespace headwise::python
