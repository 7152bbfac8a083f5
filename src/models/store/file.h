// Files whose failures are std::filesystem::filesystem_error, with the path and the system's reason.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

#include "engine/core/integer.h"
#include "models/store/unfinished.h"

namespace headwise::store {

struct CloseFile {
  void operator()(std::FILE* file) const;
};

/// In UTF-8, whatever the system's code page.
[[nodiscard]] std::string name_of(const std::filesystem::path& path);

class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] Index size() const;
  void seek(Index position);
  /// Returns how many bytes it read, which is fewer only at the end of the file.
  Index read(void* destination, Index bytes);
  [[nodiscard]] std::string read_text(Index max_bytes);

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

/// A draft beside `path`, or beside what it links to, which takes its place on commit(). Until then the old file stays
/// whole, and nobody can read the draft who cannot read that.
class AtomicFile {
 public:
  /// The draft's name ends in `suffix`.
  explicit AtomicFile(const std::filesystem::path& path, const std::filesystem::path& suffix = ".partial");

  /// For those who write by name, in place of write(). It closes the draft, since Windows cannot replace an open file.
  [[nodiscard]] const std::filesystem::path& draft();

  void write(const void* source, Index bytes);
  void commit();

 private:
  std::filesystem::path path_;
  UnfinishedFile draft_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

}  // namespace headwise::store
