// What the extension knows of PyTorch, which it does not link to.
#pragma once

#include <optional>

#include "bindings.h"
#include "headwise/tensor.h"

namespace headwise::python {

/// An attribute's name. It is never released, since static destructors run after the interpreter has gone.
[[nodiscard]] inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

/// Throws InvalidType for a type that the engine does not have. With a kind, it expects the bytes of quantized rows.
[[nodiscard]] DType dtype_of_tensor(nb::handle tensor, std::string_view name, std::optional<DType> kind);

/// Whether it is a dense tensor on the CPU, with memory of its own, and of no subclass but Parameter.
[[nodiscard]] bool is_plain_tensor(nb::handle tensor);

/// The tensor's memory, which lives as long as its storage. `device` is null for the CPU.
struct TensorMemory {
  MutableTensorView view;
  nb::object storage;
};
[[nodiscard]] TensorMemory memory_of(nb::handle given, std::string_view name, DType dtype, nb::handle device);

/// The same for a tensor that has just been made, and so needs no checks.
[[nodiscard]] MutableTensorView view_of_new(nb::handle tensor, DType dtype);

}  // namespace headwise::python
