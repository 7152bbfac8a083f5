#include "models/store/unfinished.h"

#include <chrono>
#include <thread>
#include <utility>

#include "engine/platform/platform.h"

namespace headwise::store {
namespace {

// A signal's handler may take no lock. Past so many files at once, the others are not looked after.
std::atomic<const UnfinishedFile*> unfinished_files[64];
std::atomic<int> unfinished_count = 0;
std::atomic<bool> is_removing = false;

}  // namespace

void UnfinishedFile::remove_all() {
  is_removing = true;
  for (const auto& slot : unfinished_files) {
    const UnfinishedFile* file = slot;
    // A forked child has its parent's list.
    if (file != nullptr && file->process_ == platform::process_id()) platform::remove_file(file->path_);
  }
  is_removing = false;
}

UnfinishedFile::UnfinishedFile(std::filesystem::path path) : path_(std::move(path)), process_(platform::process_id()) {
  for (auto& slot : unfinished_files) {
    const UnfinishedFile* none = nullptr;
    if (slot_ == nullptr && slot.compare_exchange_strong(none, this)) slot_ = &slot;
  }
  ++unfinished_count;
  platform::before_termination(remove_all);
}

UnfinishedFile::~UnfinishedFile() {
  if (process_ == platform::process_id()) platform::remove_file(path_);
  if (slot_ != nullptr) *slot_ = nullptr;
  // A handler on another thread may be reading this.
  while (is_removing) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (--unfinished_count > 0) return;
  platform::before_termination(nullptr);
  if (unfinished_count > 0) platform::before_termination(remove_all);  // Another thread has just begun one.
}

}  // namespace headwise::store
