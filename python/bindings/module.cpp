#include <nanobind/stl/filesystem.h>

#include <filesystem>

#include "bindings.h"
#include "headwise/error.h"

namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const headwise::InvalidType& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const headwise::InvalidArgument& error) {
    PyErr_SetObject(PyExc_ValueError, headwise::python::decoded(error.what()).ptr());
  } catch (const std::filesystem::filesystem_error& error) {
    // Not through errno, which on Windows may be another C library's than Python's.
    const std::error_condition reason = error.code().default_error_condition();
    const nanobind::str name(nanobind::cast(error.path1()));
    PyErr_SetObject(PyExc_OSError, nanobind::make_tuple(reason.value(), reason.message().c_str(), name).ptr());
  } catch (const headwise::Cancelled& error) {
    // The signal handler that stopped the call has already set its own exception.
    if (PyErr_Occurred() == nullptr) PyErr_SetString(PyExc_KeyboardInterrupt, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {  // NOLINT
  using namespace headwise::python;
  // Objects that outlive the interpreter, in a daemon thread or a traceback, are no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_arguments(module);
  bind_tensors(module);
  bind_attention(module);
  bind_cuda(module);
  bind_direct(module);
  bind_files(module);
  bind_layer(module);
  bind_machine(module);
  bind_model(module);
  bind_neural(module);
  bind_threads(module);
  bind_trace(module);
}
