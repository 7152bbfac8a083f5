// Python's arrays and options as the C++ API's, without a copy.
#pragma once

#include <array>
#include <list>
#include <optional>
#include <string_view>
#include <vector>

#include "bindings.h"
#include "engine/attention/validate.h"
#include "headwise/attention.h"
#include "tensors.h"

namespace headwise::python {

/// The tokens beside a block of a longer sequence, as in Placement.
using Block = std::array<Index, 3>;

/// The rows of Python's table of options: the C++ API's, and those that say how k and v are kept.
struct AllOptions : Options {
  std::optional<DType> key_kind, value_kind;
  std::optional<TensorView> query_starts, key_starts, block_table;
};

/// The quantized format of this name. Throws for any other.
[[nodiscard]] DType to_kind(nb::handle name);

/// Keeps the memory of the arrays that it has viewed alive.
class Arguments {
 public:
  Arguments() = default;
  /// For PyTorch tensors that all lie on a GPU.
  explicit Arguments(nb::object device) : device_(std::move(device)) {}
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments();

  /// `array` is a buffer, in which uint16 stands for bfloat16, or a PyTorch tensor on the CPU.
  [[nodiscard]] MutableTensorView view(nb::handle array, std::string_view name, bool writable,
                                       std::optional<DType> kind = {});
  [[nodiscard]] TensorView input(nb::handle array, std::string_view name) { return view(array, name, false); }
  [[nodiscard]] MutableTensorView result(nb::handle array, std::string_view name) { return view(array, name, true); }
  [[nodiscard]] std::optional<TensorView> optional_input(nb::handle array, std::string_view name);
  [[nodiscard]] std::optional<MutableTensorView> optional_result(nb::handle array, std::string_view name);

  /// With a kind, `array` holds the bytes of quantized rows.
  [[nodiscard]] MutableTensorView rows(nb::handle array, std::string_view name, std::optional<DType> kind,
                                       bool writable = false);

  /// `options` is an Options from headwise/_engine/options.py.
  [[nodiscard]] AllOptions options(const nb::tuple& options);

  /// `v` is None for the weights.
  [[nodiscard]] Call call(nb::handle q, nb::handle k, nb::handle v, const AllOptions& options, const Rows& rows = {},
                          const Block& block = {});
  [[nodiscard]] RaggedCall ragged_call(nb::handle q, nb::handle k, nb::handle v, const AllOptions& options);

  [[nodiscard]] Outputs outputs(nb::handle output, nb::handle lse, nb::handle statistics);
  [[nodiscard]] Upstream upstream(nb::handle output, nb::handle statistics, nb::handle output_gradient,
                                  nb::handle lse_gradient);
  [[nodiscard]] Gradients gradients(const nb::tuple& wanted);

  [[nodiscard]] bool has_torch_tensors() const { return !storages_.empty(); }

 private:
  MutableTensorView view_buffer(nb::handle array, std::string_view name, bool writable, std::optional<DType> kind);

  nb::object device_;
  std::list<Py_buffer> buffers_;
  std::vector<nb::object> storages_;
};

[[nodiscard]] nb::tuple to_tuple(const Dims& dims);

}  // namespace headwise::python
