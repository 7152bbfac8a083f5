#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine/core/simulation.h"
#include "engine/cpu/limits.h"
#include "headwise/build_info.h"
#include "threads.h"

namespace headwise::python {

void bind_machine(nb::module_& module) {
  module.def("build_info", [] {
    const BuildInfo info = build_info();
    return nb::make_tuple(info.version, info.compiler, info.isa, info.available_isas, info.bfloat16_product,
                          info.float16_product, info.available_products);
  });
  module.def("multiply_add_loop", [](bool for_torch) {
    return run_released(for_torch, [](const Context& context) {
      Team team(context);
      return cpu::multiply_add_loop(team);
    });
  });
  module.def("simulated_seconds", [](int threads, const nb::callable& call) {
    const Simulation simulation(threads);
    call();
    return simulation.seconds();
  });
  module.def("read_loop", [](const nb::bytes& memory, bool for_torch) {
    const auto* data = static_cast<const std::byte*>(memory.data());
    const auto size = static_cast<Index>(memory.size());
    return run_released(for_torch, [&](const Context& context) {
      Team team(context);
      return cpu::read_loop(data, size, team);
    });
  });
}

}  // namespace headwise::python
