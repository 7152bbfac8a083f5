#include "packing.h"

#include <deque>
#include <span>
#include <vector>

#include "tasks.h"

namespace headwise::ort {
namespace {

/// Masks add −10,000 or less to the padding's scores, perhaps beside a position bias. Across the gap between these two
/// biases, a weight is zero in float32.
constexpr float padding_bias = -5000, token_bias = -1000;
/// A sequence of at most this many tokens is too little work to share among threads.
constexpr Index short_sequence = 64;

struct Sequence {
  Index number = 0;
  /// Of its first token, among the packed ones.
  Index start = 0;
  /// Where its tokens stood in the padded batch.
  std::vector<Index> positions;
};

/// The positions in a sequence that are kept, or those that are not.
template <class T>
std::vector<Index> positions_of(const View<T>& kept, Index sequence, bool are_kept) {
  std::vector<Index> positions;
  for (Index position = 0; position < kept.shape[columns_axis]; ++position) {
    if ((kept.at(sequence, position) != 0) == are_kept) positions.push_back(position);
  }
  return positions;
}

/// Leaves the rows and columns at `positions` of one sequence's table. They are copied only if there is a gap.
template <class T>
void select(View<const T>& view, std::span<const Index> positions, Index length, std::deque<std::vector<T>>& storage) {
  const Index count = std::ssize(positions);
  if (positions.back() - positions.front() + 1 == count) {
    view.narrow(rows_axis, positions.front(), count, length);
    view.narrow(columns_axis, positions.front(), count, length);
    return;
  }
  if (!view) return;
  const View<const T> whole = view;
  for (const int axis : {rows_axis, columns_axis}) view.shape[axis] = whole.shape[axis] == 1 ? 1 : count;
  std::vector<T>& numbers = storage.emplace_back();
  numbers.reserve(view.count());
  for (Index head = 0; head < view.shape[heads_axis]; ++head) {
    View<const T> matrix = whole;
    matrix.narrow(heads_axis, head, 1, whole.shape[heads_axis]);
    for (const Index row : positions.first(view.shape[rows_axis])) {
      for (const Index column : positions.first(view.shape[columns_axis])) numbers.push_back(matrix.at(row, column));
    }
  }
  view.data = numbers.data();
  view.make_contiguous();
}

void attend_sequence(const Block& batch, const Sequence& sequence) {
  Block block = batch.part(batch_axis, sequence.number, 1);
  const auto place = [&](auto& own, const auto& all) {
    own.data = all.data + sequence.start * all.strides[rows_axis];
    own.shape[rows_axis] = std::ssize(sequence.positions);
  };
  place(block.q, batch.q);
  place(block.k, batch.k);
  place(block.v, batch.v);
  place(block.output, batch.output);
  std::deque<std::vector<float>> floats;
  std::deque<std::vector<Index>> integers;
  for (View<const float>& table : block.tables) select(table, sequence.positions, batch.keys(), floats);
  for (Threshold& threshold : block.thresholds) {
    select(threshold.positions, sequence.positions, batch.keys(), integers);
    select(threshold.bounds, sequence.positions, batch.keys(), integers);
  }
  attend_masked(block);
}

/// For one head. A NaN hides nothing.
bool hides(const Block& head, std::span<const Index> tokens, std::span<const Index> padding) {
  // A token that sees itself is no padding, whatever the model's input was taken to say.
  if (!std::ranges::all_of(padding, [&](Index key) { return head.bias_at(key, key) <= padding_bias; })) return false;
  const bool is_shared = !tokens.empty() && head.threshold_count == 0 && head.tables[0].shape[rows_axis] == 1;
  return std::ranges::all_of(is_shared ? tokens.first(1) : tokens, [&](Index query) {
    const auto is_seen = [&](Index key) { return head.bias_at(query, key) > token_bias; };
    const auto is_hidden = [&](Index key) { return head.bias_at(query, key) <= padding_bias; };
    return (is_seen(query) || std::ranges::any_of(tokens, is_seen)) && std::ranges::all_of(padding, is_hidden);
  });
}

}  // namespace

void attend_packed(const Block& block, const View<const Index>& kept) {
  if (std::all_of(kept.data, kept.data + kept.count(), [](Index entry) { return entry != 0; })) {
    attend_masked(block);
    return;
  }
  std::vector<Sequence> sequences;
  Index start = 0;
  Index scores = 0;
  for (Index number = 0; number < kept.shape[rows_axis]; ++number) {
    std::vector<Index> positions = positions_of(kept, number, true);
    const Index count = std::ssize(positions);
    if (count > 0) sequences.push_back({number, start, std::move(positions)});
    start += count;
    scores += count * count;
  }
  // The longest go first. One that would keep the other threads waiting is shared among them all.
  std::ranges::sort(sequences, std::greater{}, [](const Sequence& sequence) { return sequence.positions.size(); });
  const headwise_context& pool = *block.context;
  std::span<const Sequence> rest = sequences;
  for (; !rest.empty(); rest = rest.subspan(1)) {
    const Index count = std::ssize(rest.front().positions);
    if (count <= short_sequence || count * count <= scores / pool.threads) break;
    attend_sequence(block, rest.front());
    scores -= count * count;
  }
  // Of the others, each thread takes whole ones.
  const headwise_context one_thread{sizeof(headwise_context), 1, nullptr, nullptr, nullptr};
  Block batch = block;
  batch.context = &one_thread;
  for_each_task(pool, std::ssize(rest), [&](Index index) { attend_sequence(batch, rest[index]); });
}

void keep_visible_padding(const Block& block, const View<Index>& kept) {
  for (Index number = 0; number < kept.shape[rows_axis]; ++number) {
    const std::vector<Index> tokens = positions_of(kept, number, true);
    const std::vector<Index> padding = positions_of(kept, number, false);
    if (padding.empty()) continue;
    bool is_hidden = true;
    block.part(batch_axis, number, 1).for_each_head([&](const Block& head) {
      is_hidden = is_hidden && hides(head, tokens, padding);
    });
    if (!is_hidden) std::fill_n(kept.row(number), kept.shape[columns_axis], 1);
  }
}

Index count_padding(const Block& block) {
  Index count = 0;
  if (!block.tables[0]) return count;
  block.part(heads_axis, 0, 1).for_each_head([&](const Block& head) {
    for (Index key = 0; key < head.keys(); ++key) {
      count += head.bias_at(std::max<Index>(key + head.queries() - head.keys(), 0), key) <= padding_bias ? 1 : 0;
    }
  });
  return count;
}

}  // namespace headwise::ort
