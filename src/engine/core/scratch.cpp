#include "engine/core/scratch.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "engine/core/buffer.h"

namespace headwise {
namespace {

constexpr Index small_bytes = Index{4} << 20;
// Larger blocks are kept up to this total for the process, and only while they are needed now and then.
constexpr Index max_large_bytes = Index{256} << 20;
constexpr int max_small_uses = 256;
std::atomic<Index> large_bytes = 0;
std::atomic<int> keepers = 0;

}  // namespace

/// A bump allocator. What does not fit is allocated apart, and the block grows before its next use.
struct Scratch::Block {
  ~Block() { large_bytes -= counted; }

  /// Whether the block may keep `bytes`, which are then counted against the process's budget if they are many.
  bool may_keep(Index bytes) {
    large_bytes -= std::exchange(counted, 0);
    if (bytes <= small_bytes || keepers > 0) return true;
    if (small_uses > max_small_uses) return false;
    if (large_bytes.fetch_add(bytes) + bytes <= max_large_bytes) counted = bytes;
    large_bytes -= bytes - counted;
    return counted > 0;
  }

  Buffer<std::byte> memory;
  Index capacity = 0;
  Index wanted = 0;
  Index used = 0;
  Index counted = 0;
  /// How many times in a row it has lent no more than a small block could.
  int small_uses = 0;
  std::vector<Buffer<std::byte>> overflow;
  std::unique_ptr<Block> next_idle;
};

namespace {

// A stack, since calls nest: a task may run a job of its own, and `interrupted` may call Headwise again.
thread_local std::unique_ptr<Scratch::Block> idle;

}  // namespace

Scratch::Scratch() = default;

std::byte* Scratch::take(Index bytes) {
  if (!block_) {
    block_ = idle ? std::move(idle) : std::make_unique<Block>();
    idle = std::move(block_->next_idle);
    if (block_->wanted > block_->capacity) {
      block_->capacity = 0;
      block_->memory = {};  // So that the old and the new are never held at once.
      block_->memory = Buffer<std::byte>::uninitialised(block_->wanted);
      block_->capacity = block_->wanted;
    }
  }
  const Index start = std::exchange(block_->used, block_->used + round_up(bytes, cache_line));
  if (block_->used <= block_->capacity) return block_->memory.data() + start;
  return block_->overflow.emplace_back(Buffer<std::byte>::uninitialised(bytes)).data();
}

Scratch::~Scratch() {
  if (!block_) return;
  block_->overflow.clear();
  block_->wanted = std::exchange(block_->used, 0);
  block_->small_uses = block_->wanted > small_bytes ? 0 : std::min(block_->small_uses, max_small_uses) + 1;
  if (!block_->may_keep(larger(block_->wanted, block_->capacity))) {
    if (block_->capacity > small_bytes) return;
    block_->wanted = smaller(block_->wanted, small_bytes);
  }
  block_->next_idle = std::move(idle);
  idle = std::move(block_);
}

KeepAllScratch::KeepAllScratch() { ++keepers; }

KeepAllScratch::~KeepAllScratch() { --keepers; }

}  // namespace headwise
