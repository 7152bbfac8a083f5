#include "engine/cpu/rows.h"

#include "engine/core/element.h"
#include "engine/core/key_range.h"

namespace headwise::cpu {
namespace {

/// How many elements in a row equal `value`, going from `first` in steps of `stride` bytes.
template <class Bits>
Index run_length(const std::byte* first, Index stride, Index count, Bits value) {
  constexpr Index size = sizeof(Bits);
  constexpr Index per_step = 32 / size;
  Index run = 0;
  if (stride == size || stride == -size) {
    const std::uint64_t word = ~std::uint64_t{0} / static_cast<Bits>(~Bits{0}) * value;
    for (; run + per_step <= count; run += per_step) {
      const std::byte* at = first + (stride > 0 ? run : run + per_step - 1) * stride;
      std::uint64_t differences = 0;
      for (Index byte = 0; byte < 32; byte += 8) differences |= read<std::uint64_t>(at + byte) ^ word;
      if (differences != 0) break;
    }
  }
  while (run < count && read<Bits>(first + run * stride) == value) ++run;
  return run;
}

template <class Bits>
RowSummary summarize_bits(const std::byte* row, Index stride, Range keys, Bits hidden, Bits neutral) {
  if (stride == 0 && !keys.empty()) {
    if (read<Bits>(row) == hidden) return {0, 0, true};
    return {static_cast<std::int32_t>(keys.begin), static_cast<std::int32_t>(keys.end), read<Bits>(row) == neutral};
  }
  keys.begin += run_length(row + keys.begin * stride, stride, keys.size(), hidden);
  if (keys.empty()) return {0, 0, true};
  keys.end -= run_length(row + (keys.end - 1) * stride, -stride, keys.size(), hidden);
  const bool plain = run_length(row + keys.begin * stride, stride, keys.size(), neutral) == keys.size();
  return {static_cast<std::int32_t>(keys.begin), static_cast<std::int32_t>(keys.end), plain};
}

/// Narrows the row's keys to its summary's. Returns whether the operand has more to say than that.
bool narrow(const ScannedProblem& problem, const Operand& operand, const Operand& summaries, Index entry, Index length,
            Row& row) {
  auto summary = read<RowSummary>(problem.address(summaries, entry, row.head, row.query));
  // What the operand says of padding must not move the row's last key, which has a say in its bits.
  if (!summary.plain && summary.begin < length && length < summary.end)
    summary = summarize(problem.address(operand, entry, row.head, row.query), operand, {summary.begin, length});
  row.keys = intersect(row.keys, {summary.begin, summary.end});
  return !summary.plain;
}

}  // namespace

RowSummary summarize(const std::byte* row, const Operand& operand, Range keys) {
  const Index stride = operand.column_stride;
  switch (operand.dtype) {  // A bias is hidden where it has the bits of −∞.
    case DType::float32:
      return summarize_bits<std::uint32_t>(row, stride, keys, 0xff80'0000U, 0);
    case DType::float64:
      return summarize_bits<std::uint64_t>(row, stride, keys, 0xfff0'0000'0000'0000U, 0);
    case DType::float16:
      return summarize_bits<std::uint16_t>(row, stride, keys, 0xfc00U, 0);
    case DType::bfloat16:
      return summarize_bits<std::uint16_t>(row, stride, keys, 0xff80U, 0);
    default:
      return summarize_bits<std::uint8_t>(row, stride, keys, 0, 1);
  }
}

AlibiRemainder alibi_remainder(const Problem& problem, Index entry, const Row& row) {
  return {read_number(problem.address(problem.alibi, entry, row.head), problem.alibi.dtype), row.position, row.keys};
}

void describe_rows(const ScannedProblem& problem, Unit unit, Range rows, Row* described) {
  KeyRanges ranges(problem, unit.entry);
  Index slot = rows.begin / problem.group;
  Index member = rows.begin % problem.group;
  for (Row* row = described; row != described + rows.size(); ++row) {
    const Index query = problem.query_of(slot);
    *row = {unit.first_head + member, slot, query, ranges.position(query), ranges.visible(query), false, false};
    if (problem.mask) row->masked = narrow(problem, problem.mask, problem.mask_rows, unit.entry, ranges.length(), *row);
    if (problem.bias) row->biased = narrow(problem, problem.bias, problem.bias_rows, unit.entry, ranges.length(), *row);
    if (++member == problem.group) {
      member = 0;
      ++slot;
    }
  }
}

}  // namespace headwise::cpu
