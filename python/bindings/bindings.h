#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstdint>

namespace nb = nanobind;

namespace headwise::python {

void bind_arguments(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_direct(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_threads(nb::module_& module);

/// How many calls from Python have run each pass to its end.
struct CallCounts {
  std::atomic<std::int64_t> forward, backward, weights;
};

CallCounts& call_counts();

}  // namespace headwise::python
