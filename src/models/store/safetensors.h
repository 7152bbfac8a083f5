// The safetensors format, for float32: the header's length in 8 bytes, a JSON header, and the arrays' bytes.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "engine/core/watch.h"
#include "headwise/tensor.h"
#include "models/store/file.h"
#include "models/store/json.h"

namespace headwise::store {

using Metadata = std::map<std::string, std::string, std::less<>>;
/// Each has one or two axes, and adjacent columns.
using Tensors = std::map<std::string, MutableTensorView>;

/// Covers the names and contents, and not their order in a file. Any one changed byte changes it.
[[nodiscard]] std::string checksum(const Metadata& metadata, const Tensors& tensors, Watch& watch);

void write_safetensors(const std::filesystem::path& path, const Metadata& metadata, const Tensors& tensors,
                       Watch& watch);

/// Whether a file that begins with `start` is meant to be one: text has no zero bytes, and a header's length does.
[[nodiscard]] bool looks_like_safetensors(std::string_view start);

/// Throws InvalidArgument with what is wrong, as a clause about "it".
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] Index data_bytes() const { return data_bytes_; }

  /// The file must hold just these.
  void read(const Tensors& tensors, Watch& watch);

 private:
  InputFile file_;
  Json::Object entries_;
  Metadata metadata_;
  Index data_start_ = 0;
  Index data_bytes_ = 0;
};

}  // namespace headwise::store
