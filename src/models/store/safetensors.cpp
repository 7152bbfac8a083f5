#include "models/store/safetensors.h"

#include <bit>

#include "engine/core/fail.h"
#include "engine/core/views.h"
#include "models/store/checksum.h"

namespace headwise::store {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// The format's own limit.
constexpr Index max_header_bytes = 100'000'000;
constexpr Index length_bytes = 8;
constexpr const char* metadata_key = "__metadata__";

/// Calls `body(data, bytes)` for each row.
template <class Body>
void for_each_row(const MutableTensorView& tensor, Watch& watch, const Body& body) {
  for (Index row = 0; row < extent(tensor.shape, 2); ++row) {
    body(slice_address(tensor, tensor.shape.rank() - 1, row), tensor.shape[-1] * Index{sizeof(float)});
    watch.advance(tensor.shape[-1]);
  }
}

Json describe(const MutableTensorView& tensor, Index start) {
  return Json::Object{{"dtype", "F32"},
                      {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                      {"data_offsets", std::vector{start, start + element_count(tensor.shape) * Index{sizeof(float)}}}};
}

}  // namespace

std::string checksum(const Metadata& metadata, const Tensors& tensors, Watch& watch) {
  Checksum sum;
  for (const auto& [key, value] : metadata) {
    sum.add(key.data(), key.size());
    sum.add(value.data(), value.size());
  }
  for (const auto& [name, tensor] : tensors) {
    sum.add(name.data(), name.size());
    for_each_row(tensor, watch, [&](const void* row, Index bytes) { sum.add(row, bytes); });
  }
  return sum.text();
}

void write_safetensors(const std::filesystem::path& path, const Metadata& metadata, const Tensors& tensors,
                       Watch& watch) {
  Json::Object entries{{metadata_key, Json::Object(metadata.begin(), metadata.end())}};
  Index start = 0;
  for (const auto& [name, tensor] : tensors) {
    entries[name] = describe(tensor, start);
    start += element_count(tensor.shape) * Index{sizeof(float)};
  }
  std::string header = Json(std::move(entries)).dump();
  const Index size = round_up(std::ssize(header), length_bytes);
  if (size > max_header_bytes)
    fail("the model's description is over safetensors' limit of ", max_header_bytes, " bytes");
  header.resize(size, ' ');
  AtomicFile file(path);
  file.write(&size, length_bytes);
  file.write(header.data(), size);
  for (const auto& [name, tensor] : tensors)
    for_each_row(tensor, watch, [&](void* row, Index bytes) { file.write(row, bytes); });
  file.commit();
}

bool looks_like_safetensors(std::string_view start) {
  return start.substr(0, length_bytes).find(std::string_view("\0\0\0", 3)) != std::string_view::npos;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path) {
  Index size = 0;
  file_.read(&size, length_bytes);
  if (size < 0 || size > max_header_bytes)
    fail("its header claims ", size, " bytes, and the limit is ", max_header_bytes);
  data_start_ = length_bytes + size;
  data_bytes_ = file_.size() - data_start_;
  if (data_bytes_ < 0) fail("it is cut short, inside its header");
  entries_ = Json::parse(file_.read_text(size)).object();
  if (const auto found = entries_.extract(metadata_key)) {
    for (const auto& [key, value] : found.mapped().object()) metadata_[key] = value.text();
  }
}

void SafetensorsReader::read(const Tensors& tensors, Watch& watch) {
  for (const auto& [name, entry] : entries_) {
    if (!tensors.contains(name)) fail("it has an array ", name, ", which its graph does not");
  }
  Index total = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) fail("it has no array ", name);
    const Json::List& offsets = found->second["data_offsets"].list();
    const Index start = offsets.empty() ? 0 : offsets[0].integer(0, Index{1} << 56);
    const std::string expected = describe(tensor, start).dump();
    if (found->second.dump() != expected)
      fail("its ", name, " is ", found->second.dump().substr(0, 200), ", not ", expected);
    file_.seek(data_start_ + smaller(start, data_bytes_));
    for_each_row(tensor, watch, [&](void* row, Index bytes) {
      if (file_.read(row, bytes) != bytes) fail("it is cut short");
      total += bytes;
    });
  }
  if (total != data_bytes_) fail("it has ", data_bytes_, " bytes of arrays, and its header describes ", total);
}

}  // namespace headwise::store
