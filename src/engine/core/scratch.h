// Temporary memory that each thread keeps between calls, so that a warm call allocates nothing.
#pragma once

#include <memory>

#include "engine/core/integer.h"

namespace headwise {

/// Lends memory until it is destroyed, which must happen on the thread that used it.
class Scratch {
 public:
  Scratch();
  ~Scratch();

  /// Uninitialised memory that starts on a cache line.
  [[nodiscard]] std::byte* take(Index bytes);

  struct Block;

 private:
  std::unique_ptr<Block> block_;
};

/// While one of these exists, threads keep their scratch memory however large it is.
class KeepAllScratch {
 public:
  KeepAllScratch();
  KeepAllScratch(const KeepAllScratch&) = delete;
  KeepAllScratch& operator=(const KeepAllScratch&) = delete;
  ~KeepAllScratch();
};

}  // namespace headwise
