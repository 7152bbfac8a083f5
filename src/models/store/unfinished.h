#pragma once

#include <atomic>
#include <filesystem>

namespace headwise::store {

/// A file that is removed when this ends, or when the process is ended first: see platform::before_termination.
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

  static void remove_all();
};

}  // namespace headwise::store
