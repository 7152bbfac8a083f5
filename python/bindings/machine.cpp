// What this machine has, and what it can do at best, for the benchmark to compare with.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine/core/simulation.h"
#include "engine/cpu/isa.h"
#include "headwise/build_info.h"
#include "threads.h"

namespace headwise::python {

namespace {

constexpr double worth_every_thread = 1e15;

/// Runs nothing but float32 multiply-adds for some tens of milliseconds, and returns their count.
double multiply_add_loop(bool for_torch) {
  return run_released(for_torch, [](const Context& context) {
    Team team(context);
    const cpu::Isa& isa = cpu::active_isa();
    const Index tasks = Index{64} * team.threads();
    std::atomic<double> operations_in_a_task = 0;
    team.for_each(tasks, worth_every_thread, [&](Index) { operations_in_a_task = isa.multiply_add_loop(200'000); });
    return operations_in_a_task * static_cast<double>(tasks);
  });
}

/// Reads every whole megabyte of the memory once, and returns how many bytes that was.
double read_loop(const nb::bytes& memory, bool for_torch) {
  constexpr Index step = Index{1} << 20;
  const auto* data = static_cast<const std::byte*>(memory.data());
  const Index steps = static_cast<Index>(memory.size()) / step;
  run_released(for_torch, [&](const Context& context) {
    const cpu::Isa& isa = cpu::active_isa();
    Team(context).for_each(steps, worth_every_thread, [&](Index task) { isa.read_loop(data + task * step, step); });
  });
  return static_cast<double>(steps * step);
}

}  // namespace

void bind_machine(nb::module_& module) {
  module.def("build_info", [] {
    const BuildInfo info = build_info();
    return nb::make_tuple(info.version, info.compiler, info.isa, info.available_isas, info.bfloat16_product,
                          info.float16_product, info.available_products);
  });
  module.def("multiply_add_loop", multiply_add_loop);
  module.def("read_loop", read_loop);
  module.def("simulated_seconds", [](int threads, const nb::callable& call) {
    const Simulation simulation(threads);
    call();
    return simulation.seconds();
  });
}

}  // namespace headwise::python
