#include "models/store/unfinished.h"

#include <unistd.h>

#include <csignal>
#include <utility>

namespace headwise::store {
namespace {

// A signal's handler may take no lock. Past so many files at once, the others are not looked after.
std::atomic<const UnfinishedFile*> unfinished_files[64];
std::atomic<int> unfinished_count = 0;
std::atomic<bool> is_ending = false;

void replace_handlers(void (*before)(int), void (*after)(int)) {
  for (const int signal : {SIGTERM, SIGHUP, SIGINT}) {
    struct sigaction action = {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != before) continue;
    action.sa_handler = after;
    action.sa_flags = 0;
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace

void UnfinishedFile::remove_all_and_end(int signal) {
  is_ending = true;
  for (const auto& slot : unfinished_files) {
    const UnfinishedFile* file = slot;
    // A forked child has its parent's list.
    if (file != nullptr && file->process_ == getpid()) unlink(file->path_.c_str());
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  is_ending = false;  // A container's first process outlives that.
}

UnfinishedFile::UnfinishedFile(std::filesystem::path path) : path_(std::move(path)), process_(getpid()) {
  for (auto& slot : unfinished_files) {
    const UnfinishedFile* none = nullptr;
    if (slot_ == nullptr && slot.compare_exchange_strong(none, this)) slot_ = &slot;
  }
  ++unfinished_count;
  replace_handlers(SIG_DFL, remove_all_and_end);
}

UnfinishedFile::~UnfinishedFile() {
  if (process_ == getpid()) unlink(path_.c_str());
  if (slot_ != nullptr) *slot_ = nullptr;
  while (is_ending) usleep(1000);  // A handler on another thread may be reading this.
  if (--unfinished_count > 0) return;
  replace_handlers(remove_all_and_end, SIG_DFL);
  if (unfinished_count > 0) replace_handlers(SIG_DFL, remove_all_and_end);  // Another thread has just begun one.
}

}  // namespace headwise::store
