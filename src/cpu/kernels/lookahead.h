#pragma once

#include "cpu/kernels/simd.h"
#include "cpu/plans.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Memory that will be needed soon. The products fetch it a few lines at a time, so that the wait for it hides
/// behind their arithmetic.
class Lookahead {
 public:
  HEADWISE_INLINE void clear() {
    count_ = current_ = lines_ = 0;
    countdown_ = never;
  }

  /// Queues the rows, unless their elements lie apart or the queue is full.
  HEADWISE_INLINE void add(const Strided& matrix, Index rows, Index columns) {
    Index bytes = columns * matrix.column_stride;
    if (count_ == capacity || rows <= 0 || bytes <= 0 || matrix.column_stride > 8) return;
    if (matrix.row_stride == bytes) {
      bytes *= rows;
      rows = 1;
    }
    // Counted from the start of a line, so that a misaligned row's last line is not missed.
    const auto lead = static_cast<Index>(reinterpret_cast<std::uintptr_t>(matrix.data) % line);
    const Index row_lines = ceil_div(bytes + lead, line);
    regions_[count_++] = {reinterpret_cast<std::uintptr_t>(matrix.data), row_lines, row_lines,
                          matrix.row_stride - row_lines * line, rows};
    lines_ += rows * row_lines;
  }

  /// Sets the pace so that the queue lasts for most of the next `operations` multiply-adds of vectors.
  HEADWISE_INLINE void spread_over(Index operations) {
    interval_ = larger(operations * burst * 3 / (4 * larger(lines_, 1)), 12 * burst);
    countdown_ = lines_ > 0 ? 0 : never;
  }

  HEADWISE_INLINE void advance(Index operations) {
    countdown_ -= operations;
    if (countdown_ < 0) [[unlikely]]
      fetch();
  }

 private:
  static constexpr Index capacity = 12;
  static constexpr Index line = 64;
  static constexpr Index burst = 8;
  static constexpr Index never = Index{1} << 62;

  HEADWISE_INLINE void fetch() {
    for (; countdown_ < 0; countdown_ += interval_) {
      Region& region = regions_[current_];
      if (region.lines_left > burst) {
        HEADWISE_UNROLL for (Index index = 0; index < burst; ++index) prefetch(region.next + index * line);
        region.next += burst * line;
        region.lines_left -= burst;
        continue;
      }
      for (Index fetched = 0; fetched < burst && region.lines_left <= burst && region.rows > 0; --region.rows) {
        for (Index index = 0; index < region.lines_left; ++index) prefetch(region.next + index * line);
        fetched += region.lines_left;
        region.next += region.lines_left * line + region.gap;
        region.lines_left = region.row_lines;
      }
      if (region.rows == 0 && ++current_ == count_) countdown_ = never;
    }
  }

  struct Region {
    std::uintptr_t next;
    Index lines_left, row_lines, gap, rows;
  };

  Region regions_[capacity] = {};
  Index count_ = 0, current_ = 0, lines_ = 0, interval_ = 0, countdown_ = never;
};

}  // namespace headwise::cpu::HEADWISE_ISA
