// Where rows come from. A kernel asks a source for a tile of keys or values, and does not know how they are kept.
#pragma once

#include <cstddef>

#include "engine/core/formats.h"
#include "engine/cpu/rows.h"

namespace headwise::cpu {

/// A matrix of any element type, or of quantized blocks. Strides count bytes.
struct Strided {
  std::byte* data;
  DType dtype;
  Index row_stride;
  Index column_stride;

  /// From the start of a row to this column, which in blocks is the first of one.
  [[nodiscard]] HEADWISE_INLINE Index bytes_to(Index column) const {
    return is_quantized(dtype) ? bytes_of_blocks(dtype, column) : column * column_stride;
  }

  [[nodiscard]] HEADWISE_INLINE Strided from(Index row, Index column = 0) const {
    return {data + row * row_stride + bytes_to(column), dtype, row_stride, column_stride};
  }
};

HEADWISE_INLINE Strided matrix_of(const Problem& problem, const Operand& operand, Index entry, Index head) {
  return {problem.address(operand, entry, head), operand.dtype, operand.row_stride, operand.column_stride};
}

/// The rows of one key head: a matrix, or pages that are each one.
class Source {
 public:
  HEADWISE_INLINE Source(const Strided& rows) : rows_(rows) {}
  HEADWISE_INLINE Source(const Strided& first_page, const Paging& paging, Index entry, Index page_stride)
      : rows_(first_page),
        pages_(paging.pages + entry * paging.pages_per_entry),
        page_length_(paging.length),
        page_stride_(page_stride) {}

  /// The type and the strides, which every page shares.
  [[nodiscard]] HEADWISE_INLINE const Strided& layout() const { return rows_; }
  [[nodiscard]] HEADWISE_INLINE bool is_paged() const { return pages_ != nullptr; }

  [[nodiscard]] HEADWISE_INLINE Source from(Index row) const {
    Source later = *this;
    later.first_ += row;
    return later;
  }

  /// Calls `visit(matrix, rows)` for each run of the first `count` rows that lies in one page, or in pages that adjoin.
  template <class Visit>
  HEADWISE_INLINE void for_each_run(Index count, const Visit& visit) const {
    Index page = is_paged() ? first_ / page_length_ : 0;
    Index slot = first_ - page * page_length_;
    const bool may_adjoin = page_stride_ == page_length_ * rows_.row_stride;
    for (Index row = 0; row < count; ++page, slot = 0) {
      Range rows{row, is_paged() ? smaller(row + page_length_ - slot, count) : count};
      Strided run = rows_.from(slot);
      if (is_paged()) run.data += pages_[page] * page_stride_;
      for (; rows.end < count && may_adjoin && pages_[page + 1] == pages_[page] + 1; ++page) {
        rows.end = smaller(rows.end + page_length_, count);
      }
      visit(run, rows);
      row = rows.end;
    }
  }

  /// The first `count` rows if they lie in one page, and otherwise a matrix with no data.
  [[nodiscard]] HEADWISE_INLINE Strided only_run(Index count) const {
    Strided only{};
    if (!is_paged()) return rows_.from(first_);
    if (first_ % page_length_ + count <= page_length_)
      for_each_run(count, [&](const Strided& run, Range) { only = run; });
    return only;
  }

  /// Whether two sources have the same rows, as where v is the start of k.
  [[nodiscard]] HEADWISE_INLINE bool coincides_with(const Source& other) const {
    return rows_.data == other.rows_.data && rows_.dtype == other.rows_.dtype &&
           rows_.row_stride == other.rows_.row_stride && rows_.column_stride == other.rows_.column_stride &&
           page_stride_ == other.page_stride_;
  }

 private:
  Strided rows_;
  const Index* pages_ = nullptr;
  Index page_length_ = 0, page_stride_ = 0;
  Index first_ = 0;
};

HEADWISE_INLINE Source keys_of(const Problem& problem, Unit unit) {
  return {matrix_of(problem, problem.k, unit.entry, unit.first_head), problem.paging, unit.entry,
          problem.paging.key_stride};
}

HEADWISE_INLINE Source values_of(const Problem& problem, Unit unit) {
  return {matrix_of(problem, problem.v, unit.entry, unit.first_head), problem.paging, unit.entry,
          problem.paging.value_stride};
}

}  // namespace headwise::cpu
