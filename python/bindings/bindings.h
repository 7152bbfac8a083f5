#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstdint>
#include <string_view>

namespace nb = nanobind;

namespace headwise::python {

void bind_arguments(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_cuda(nb::module_& module);
void bind_direct(nb::module_& module);
void bind_files(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_model(nb::module_& module);
void bind_neural(nb::module_& module);
void bind_threads(nb::module_& module);
void bind_trace(nb::module_& module);

/// For text that quotes a user's file, which need not be valid UTF-8.
[[nodiscard]] inline nb::object decoded(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

/// How many calls from Python have run each pass to its end.
struct CallCounts {
  std::atomic<std::int64_t> forward, backward, weights;
};

inline CallCounts call_counts;

}  // namespace headwise::python
