#pragma once

#include <atomic>
#include <filesystem>

namespace headwise::store {

/// A file that is removed when this ends, or when SIGTERM, SIGHUP or SIGINT ends the process first. A signal that the
/// program handles or ignores is left to it.
class UnfinishedFile {
 public:
  explicit UnfinishedFile(std::filesystem::path path);
  UnfinishedFile(const UnfinishedFile&) = delete;
  UnfinishedFile& operator=(const UnfinishedFile&) = delete;
  ~UnfinishedFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::atomic<const UnfinishedFile*>* slot_ = nullptr;
  int process_;

  static void remove_all_and_end(int signal);
};

}  // namespace headwise::store
