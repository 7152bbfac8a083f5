#include "models/store/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "engine/core/fail.h"

namespace headwise::store {
namespace {

namespace fs = std::filesystem;

void check(bool succeeded, const char* action, const fs::path& path) {
  if (!succeeded) throw fs::filesystem_error(action, path, std::error_code(errno, std::generic_category()));
}

/// A link may lead to a file that does not exist yet.
fs::path followed(const fs::path& path) {
  constexpr int most_links = 40;
  fs::path target = fs::absolute(path);
  for (int links = 0; fs::is_symlink(target); ++links) {
    if (links == most_links) fail(path.string(), " is a link that leads back to itself");
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

/// By name, since whoever wrote a draft by name may have made it anew.
bool sync(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool succeeded = fsync(descriptor) == 0;
  const int reason = errno;
  close(descriptor);
  errno = reason;
  return succeeded;
}

}  // namespace

void CloseFile::operator()(std::FILE* file) const { std::fclose(file); }

InputFile::InputFile(const fs::path& path) : path_(path), file_(std::fopen(path.c_str(), "rbe")) {
  check(file_ != nullptr, "cannot open", path_);
}

Index InputFile::size() const { return static_cast<Index>(fs::file_size(path_)); }

void InputFile::seek(Index position) { check(std::fseek(file_.get(), position, SEEK_SET) == 0, "cannot read", path_); }

Index InputFile::read(void* destination, Index bytes) {
  const std::size_t count = std::fread(destination, 1, bytes, file_.get());
  check(std::ferror(file_.get()) == 0, "cannot read", path_);
  return static_cast<Index>(count);
}

std::string InputFile::read_text(Index most_bytes) {
  std::string text(most_bytes, '\0');
  text.resize(read(text.data(), most_bytes));
  return text;
}

AtomicFile::AtomicFile(const fs::path& path, const fs::path& suffix)
    : path_(followed(path)), draft_(path_.parent_path() / concatenate('.', std::random_device()(), suffix.string())) {
  if (fs::exists(path_) && !fs::is_regular_file(path_)) fail(path.string(), " exists, and is not an ordinary file");
  const int descriptor =
      open(draft().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, fs::exists(path_) ? 0600 : 0666);
  check(descriptor >= 0, "cannot write", path);
  file_.reset(fdopen(descriptor, "wb"));
  check(file_ != nullptr, "cannot write", path);
}

void AtomicFile::write(const void* source, Index bytes) {
  check(static_cast<Index>(std::fwrite(source, 1, bytes, file_.get())) == bytes, "cannot write", path_);
}

void AtomicFile::commit() {
  check(std::fclose(file_.release()) == 0 && sync(draft()), "cannot write", path_);
  if (struct stat old = {}; stat(path_.c_str(), &old) == 0) {
    // Only root may give a file away. If the group cannot be kept either, its rights must not go to another.
    const bool keeps_group = chown(draft().c_str(), old.st_uid, old.st_gid) == 0 ||
                             chown(draft().c_str(), static_cast<uid_t>(-1), old.st_gid) == 0;
    const mode_t mode = old.st_mode & 0777U;
    chmod(draft().c_str(), keeps_group ? mode : mode & (0707U | mode << 3U));
  }
  check(std::rename(draft().c_str(), path_.c_str()) == 0, "cannot write", path_);
  sync(path_.parent_path());  // Not every file system can.
}

}  // namespace headwise::store
