// The fields of Python's Options, by name, as those of the C++ API.
#include <nanobind/stl/optional.h>

#include "arguments.h"
#include "engine/core/fail.h"

namespace headwise::python {
namespace {

/// Calls `visit(name, field)` for each row of the table in headwise/_engine/options.py.
template <class Visit>
void for_each_option(AllOptions& options, const Visit& visit) {
  visit("mask", options.mask);
  visit("bias", options.bias);
  visit("offsets", options.offsets);
  visit("key_lengths", options.key_lengths);
  visit("segments", options.segments);
  visit("alibi", options.alibi);
  visit("sinks", options.sinks);
  visit("seed", options.seed);
  visit("causal", options.causal);
  visit("left", options.window.left);
  visit("right", options.window.right);
  visit("offset", options.offset);
  visit("scale", options.scale);
  visit("softcap", options.softcap);
  visit("dropout", options.dropout);
  visit("key_kind", options.key_kind);
  visit("value_kind", options.value_kind);
  visit("query_starts", options.query_starts);
  visit("key_starts", options.key_starts);
  visit("block_table", options.block_table);
}

/// Fields are read by their place, which is quicker. A row that only Python had would be ignored without a word.
void check_table(nb::handle type) {
  static nb::handle checked;
  if (type.is(checked)) return;
  nb::list names;
  AllOptions unused;
  for_each_option(unused, [&](const char* name, const auto&) { names.append(name); });
  const nb::object given = nb::getattr(type, "_fields", nb::none());
  if (!given.equal(nb::tuple(names)))
    fail<InvalidType>("options has the fields ", nb::repr(given).c_str(), "; expected ", nb::repr(names).c_str());
  checked = type.inc_ref();
}

}  // namespace

AllOptions Arguments::options(const nb::tuple& options) {
  check_table(options.type());
  AllOptions result;
  auto next = options.begin();
  for_each_option(result, [&]<class Field>(std::string_view name, Field& field) {
    const nb::handle value = *next++;
    if (value.is_none()) return;
    if constexpr (std::is_same_v<Field, std::optional<TensorView>>) {
      field = input(value, name == "offsets" ? "offset" : name);
    } else if constexpr (std::is_same_v<Field, std::optional<std::uint64_t>>) {
      field = static_cast<std::uint64_t>(nb::cast<Index>(value));
    } else if constexpr (std::is_same_v<Field, std::optional<DType>>) {
      field = to_kind(value);
    } else {
      field = nb::cast<Field>(value);
    }
  });
  return result;
}

}  // namespace headwise::python
