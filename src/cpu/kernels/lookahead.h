#pragma once

#include "cpu/kernels/simd.h"
#include "cpu/plans.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Memory that will be needed soon. The products fetch it a few lines at a time, so that the wait for it hides
/// behind their arithmetic.
class Lookahead {
 public:
  HEADWISE_INLINE void clear() { count_ = current_ = lines_ = 0; }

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
    regions_[count_++] = {reinterpret_cast<std::uintptr_t>(matrix.data) - lead, 0, bytes + lead, matrix.row_stride, rows};
    lines_ += rows * ceil_div(bytes + lead, line);
  }

  /// Sets the pace so that the queue lasts for most of the next `operations` multiply-adds of vectors.
  HEADWISE_INLINE void spread_over(Index operations) {
    pace_ = smaller(ceil_div(lines_ * unit * 5, 4 * larger(operations, 1)), unit / 12);
    credit_ = 0;
  }

  HEADWISE_INLINE void advance(Index operations) {
    if (current_ == count_) return;
    credit_ += pace_ * operations;
    Region region = regions_[current_];
    for (; credit_ >= unit; credit_ -= unit) {
      __builtin_prefetch(reinterpret_cast<const void*>(region.row + region.offset), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      region.offset += line;
      if (region.offset < region.bytes) continue;
      region.offset = 0;
      region.row += region.stride;
      if (--region.rows > 0) continue;
      if (++current_ == count_) return;
      region = regions_[current_];
    }
    regions_[current_] = region;
  }

 private:
  static constexpr Index capacity = 12;
  static constexpr Index line = 64;
  /// The pace and the credit count lines in fixed point.
  static constexpr Index unit = 1 << 16;

  struct Region {
    std::uintptr_t row;
    Index offset, bytes, stride, rows;
  };

  Region regions_[capacity] = {};
  Index count_ = 0, current_ = 0, lines_ = 0, pace_ = 0, credit_ = 0;
};

}  // namespace headwise::cpu::HEADWISE_ISA
