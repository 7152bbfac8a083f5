// Python writes its files through the library's own drafts.
#include <nanobind/stl/filesystem.h>

#include "models/store/file.h"
#include "threads.h"

namespace headwise::python {

void bind_files(nb::module_& module) {
  using Path = std::filesystem::path;
  nb::class_<store::AtomicFile>(module, "AtomicFile")
      .def(nb::init<const Path&, const Path&>())
      .def("draft", &store::AtomicFile::draft)
      .def("commit", [](store::AtomicFile& file) { run_released(false, [&](const Context&) { file.commit(); }); });
}

}  // namespace headwise::python
