#include "models/store/file.h"

#include <cerrno>
#include <random>

#include "engine/core/fail.h"
#include "engine/platform/platform.h"

namespace headwise::store {
namespace {

namespace fs = std::filesystem;

void check(bool succeeded, const char* action, const fs::path& path) {
  if (!succeeded) throw fs::filesystem_error(action, path, std::error_code(errno, std::generic_category()));
}

/// A link may lead to a file that does not exist yet.
fs::path followed(const fs::path& path) {
  constexpr int max_links = 40;
  fs::path target = fs::absolute(path);
  for (int links = 0; fs::is_symlink(target); ++links) {
    if (links == max_links) fail(name_of(path), " is a link that leads back to itself");
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

}  // namespace

std::string name_of(const fs::path& path) {
  const std::u8string name = path.u8string();
  return {name.begin(), name.end()};
}

void CloseFile::operator()(std::FILE* file) const { std::fclose(file); }

InputFile::InputFile(const fs::path& path) : path_(path), file_(platform::open_to_read(path)) {
  check(file_ != nullptr, "cannot open", path_);
}

Index InputFile::size() const { return static_cast<Index>(fs::file_size(path_)); }

void InputFile::seek(Index position) { check(platform::seek(file_.get(), position), "cannot read", path_); }

Index InputFile::read(void* destination, Index bytes) {
  const std::size_t count = std::fread(destination, 1, bytes, file_.get());
  check(std::ferror(file_.get()) == 0, "cannot read", path_);
  return static_cast<Index>(count);
}

std::string InputFile::read_text(Index max_bytes) {
  std::string text(max_bytes, '\0');
  text.resize(read(text.data(), max_bytes));
  return text;
}

AtomicFile::AtomicFile(const fs::path& path, const fs::path& suffix)
    : path_(followed(path)),
      draft_((path_.parent_path() / concatenate('.', std::random_device()())).concat(suffix.native())) {
  if (fs::exists(path_) && !fs::is_regular_file(path_)) fail(name_of(path), " exists, and is not an ordinary file");
  file_.reset(platform::create_draft(draft_.path(), path_));
  check(file_ != nullptr, "cannot write", path);
}

void AtomicFile::write(const void* source, Index bytes) {
  check(static_cast<Index>(std::fwrite(source, 1, bytes, file_.get())) == bytes, "cannot write", path_);
}

const fs::path& AtomicFile::draft() {
  check(file_ == nullptr || std::fclose(file_.release()) == 0, "cannot write", path_);
  return draft_.path();
}

void AtomicFile::commit() { check(platform::replace(draft(), path_), "cannot write", path_); }

}  // namespace headwise::store
