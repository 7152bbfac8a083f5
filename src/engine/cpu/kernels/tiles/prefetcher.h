#pragma once

#include "engine/cpu/kernels/simd/simd.h"
#include "engine/cpu/plans.h"

namespace headwise::cpu::HEADWISE_ISA {

/// `count` pieces of memory, `step` bytes apart. Four addresses `spacing` apart touch every line of a piece.
struct Pieces {
  std::uintptr_t next = 0;
  Index step = 0, spacing = 0, count = 0;

  HEADWISE_INLINE void fetch_half(int half) const {
    prefetch(next + 2 * half * spacing);
    prefetch(next + (2 * half + 1) * spacing);
  }
};

/// Memory that will be needed soon. The products fetch it from within their inner loop, so that the wait for it hides
/// behind their arithmetic. Dozens of requests at once would fill the core's queue of misses, and stall it.
class Prefetcher {
 public:
  HEADWISE_INLINE void clear() {
    count_ = current_ = pieces_ = 0;
    countdown_ = never;
  }

  /// Queues the rows, unless their elements lie apart or the queue is full.
  HEADWISE_INLINE void add(const Strided& matrix, Index rows, Index columns) {
    const Index bytes = matrix.bytes_to(columns);
    if (count_ == capacity || rows <= 0 || bytes <= 0 || matrix.column_stride > 8) return;
    // Counted from the start of a line, so that a misaligned row's last line is not missed.
    const auto lead = static_cast<Index>(reinterpret_cast<std::uintptr_t>(matrix.data) % line);
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(matrix.data) - lead;
    Region& region = regions_[count_++];
    if (matrix.row_stride == bytes) {
      region = {{first, 4 * line, line, ceil_div(bytes * rows + lead, 4 * line)}, 0, 0, 1};
    } else {
      const Index lines = ceil_div(bytes + lead, line);
      const Index passes = ceil_div(lines, 4);
      const Index piece_lines = ceil_div(lines, passes);
      region = {{first, matrix.row_stride, ceil_div((piece_lines - 1) * line, 3), rows},
                rows,
                piece_lines * line - rows * matrix.row_stride,
                passes};
    }
    pieces_ += region.pieces.count * region.passes;
  }

  HEADWISE_INLINE void add(const Source& source, Index rows, Index columns) {
    source.for_each_run(rows, [&](const Strided& run, Range own) HEADWISE_LAMBDA { add(run, own.size(), columns); });
  }

  /// Sets the pace so that the queue lasts for most of the next `operations` multiply-adds of vectors.
  HEADWISE_INLINE void spread_over(Index operations) {
    interval_ = operations * 3 / (4 * larger(pieces_, 1)) + 1;
    countdown_ = pieces_ > 0 ? 0 : never;
  }

  /// What to fetch during the next `operations`: up to `most` pieces.
  [[nodiscard]] HEADWISE_INLINE Pieces take(Index operations, Index most) {
    countdown_ -= operations;
    if (countdown_ >= 0) return {};
    Region& region = regions_[current_];
    Pieces due = region.pieces;
    due.count = smaller(smaller(ceil_div(-countdown_, interval_), most), due.count);
    countdown_ += due.count * interval_;
    region.pieces.next += due.count * due.step;
    region.pieces.count -= due.count;
    if (region.pieces.count > 0) return due;
    region.pieces.next += region.to_next_pass;
    region.pieces.count = region.rows;
    if (--region.passes == 0 && ++current_ == count_) countdown_ = never;
    return due;
  }

 private:
  static constexpr Index capacity = 24;
  static constexpr Index line = 64;
  static constexpr Index never = Index{1} << 62;

  /// Rows that lie apart and are longer than a piece take several passes.
  struct Region {
    Pieces pieces;
    Index rows, to_next_pass, passes;
  };

  Region regions_[capacity] = {};
  Index count_ = 0, current_ = 0, pieces_ = 0, interval_ = 0, countdown_ = never;
};

}  // namespace headwise::cpu::HEADWISE_ISA
