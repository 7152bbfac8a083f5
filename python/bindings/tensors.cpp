#include "tensors.h"

#include <nanobind/ndarray.h>

#include <array>

#include "engine/core/fail.h"
#include "engine/core/integer.h"

namespace headwise::python {
namespace {

using Description = nb::dlpack::dltensor;

/// The start of DLPack 1's table of C functions. One call of it stands for five attributes.
struct ExchangeApi {
  std::uint32_t major_version, minor_version;
  const void *older, *unused[3];
  int (*describe)(void* tensor, Description* description);
};

// These are set once headwise.torch has been imported, and never released.
const ExchangeApi* exchange = nullptr;
nb::handle tensor_class, parameter_class, torch_bytes;
/// In the order of DType.
std::array<nb::handle, 7> torch_dtypes;

bool is_on_cpu(const Description& description) { return description.device.device_type == nb::device::cpu::value; }

MutableTensorView view_of(const Description& description, DType dtype) {
  MutableTensorView view(static_cast<std::byte*>(description.data) + description.byte_offset, dtype, {}, {});
  for (int axis = 0; axis < description.ndim; ++axis) {
    view.shape.push_back(description.shape[axis]);
    view.strides.push_back(description.strides[axis]);
  }
  return view;
}

void check_device(nb::handle tensor, std::string_view name, nb::handle device) {
  if (device.is_valid() ? device.equal(tensor.attr("device")) : nb::cast<bool>(tensor.attr("is_cpu"))) return;
  fail(name, " is on ", nb::str(tensor.attr("device")).c_str(), "; expected ",
       device.is_valid() ? nb::str(device).c_str() : "the CPU", ", like the other tensors");
}

}  // namespace

DType dtype_of_tensor(nb::handle tensor, std::string_view name, std::optional<DType> kind) {
  static const nb::handle attribute = interned("dtype");
  if (!tensor_class.is_valid() ||
      !PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_class.ptr())))
    fail<InvalidType>(name, " is a ", nb::inst_name(tensor).c_str(), "; expected an array or a tensor");
  const nb::object dtype = tensor.attr(attribute);
  if (kind) {
    if (!dtype.is(torch_bytes)) fail<InvalidType>(name, " is ", *kind, ", but its data are not uint8");
    return *kind;
  }
  for (std::size_t index = 0; index < torch_dtypes.size(); ++index) {
    if (dtype.is(torch_dtypes.at(index))) return static_cast<DType>(index);
  }
  fail<InvalidType>(name, " has the unsupported type ", nb::str(dtype).c_str());
}

bool is_plain_tensor(nb::handle tensor) {
  if (!tensor.type().is(tensor_class) && !tensor.type().is(parameter_class)) return false;
  Description description;
  if (exchange->describe(tensor.ptr(), &description) == 0) return is_on_cpu(description);
  PyErr_Clear();
  return false;
}

TensorMemory memory_of(nb::handle given, std::string_view name, DType dtype, nb::handle device) {
  static const struct {
    nb::handle is_neg = interned("is_neg"), storage = interned("untyped_storage"), offset = interned("storage_offset"),
               bytes = interned("nbytes");
  } names;
  const nb::object tensor = given.attr(names.is_neg)().is(Py_True) ? given.attr("resolve_neg")() : nb::borrow(given);
  Description description;
  if (exchange->describe(tensor.ptr(), &description) != 0) {
    const nb::python_error error;
    check_device(tensor, name, device);
    fail<InvalidType>(name, " is not an ordinary dense tensor: ", nb::str(error.value()).c_str());
  }
  if (device.is_valid() || !is_on_cpu(description)) check_device(tensor, name, device);
  if (description.ndim > max_rank) fail(name, " has ", description.ndim, " dimensions; expected at most ", max_rank);
  const MutableTensorView view = view_of(description, dtype);
  const nb::object storage = tensor.attr(names.storage)();
  if (element_count(view.shape) == 0) return {view, storage};
  // A tensor keeps its shape when its storage is freed, as sharded training does.
  auto last = nb::cast<Index>(tensor.attr(names.offset)());
  for (int axis = 0; axis < view.shape.rank(); ++axis) last += (view.shape[axis] - 1) * view.strides[axis];
  if (const auto bytes = nb::cast<Index>(storage.attr(names.bytes)()); (last + 1) * size_of(dtype) > bytes) {
    fail(name, " has shape ", view.shape, ", but its storage holds only ", bytes, " bytes");
  }
  if (view.data == nullptr) {  // Autograd's ZeroTensor has no memory at all, and its copy has.
    const nb::object copy = tensor.attr("clone")();
    const MutableTensorView zeros = view_of_new(copy, dtype);
    if (zeros.data == nullptr) fail<InvalidType>(name, " is not an ordinary dense tensor: it has no memory");
    return {zeros, copy};
  }
  return {view, storage};
}

MutableTensorView view_of_new(nb::handle tensor, DType dtype) {
  Description description;
  if (exchange->describe(tensor.ptr(), &description) != 0) throw nb::python_error();
  return view_of(description, dtype);
}

void bind_tensors(nb::module_& module) {
  module.def("register_torch", [](nb::handle torch) {
    for (std::size_t index = 0; index < torch_dtypes.size(); ++index) {
      torch_dtypes.at(index) = nb::getattr(torch, std::string(to_string(static_cast<DType>(index))).c_str()).release();
    }
    torch_bytes = nb::getattr(torch, "uint8").release();
    const auto capsule = nb::cast<nb::capsule>(torch.attr("Tensor").attr("__dlpack_c_exchange_api__"));
    exchange = static_cast<const ExchangeApi*>(capsule.data("dlpack_exchange_api"));
    while (exchange != nullptr && exchange->major_version != 1)
      exchange = static_cast<const ExchangeApi*>(exchange->older);
    if (exchange == nullptr || exchange->describe == nullptr)
      throw nb::import_error("this PyTorch no longer describes its tensors in DLPack 1; upgrade Headwise");
    tensor_class = nb::getattr(torch, "Tensor").release();
    parameter_class = nb::getattr(torch.attr("nn"), "Parameter").release();
  });
}

}  // namespace headwise::python
