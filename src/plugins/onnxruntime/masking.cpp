// Exported masks add a huge finite number in place of −∞. That hides a key only from a row that has another. So the
// engine first runs with the keys hidden, and then the rows that have no other run again, with the true numbers.
#include "block.h"

#include <limits>

namespace headwise::ort {
namespace {

using Table = View<const float>;

bool stands_for_minus_infinity(const Block& block, float bias) { return bias <= block.hiding; }
/// No difference between two scores makes up for the gap from such a bias to the other kind.
bool outweighs_hidden(const Block& block, float bias) { return !(bias <= block.hiding / 1000); }
/// Whether adding it leaves nothing of a score.
bool absorbs(float bias) { return bias <= -1e30F; }

bool counts_up(const View<const Index>& view, int axis, Index count) {
  if (view.count() != count || view.shape[axis] != count) return false;
  constexpr Index limit = Index{1} << 60;  // So that differences do not overflow.
  if (view.data[0] < -limit || view.data[0] > limit) return false;
  for (Index index = 1; index < count; ++index) {
    if (view.data[index] != view.data[0] + index) return false;
  }
  return true;
}

bool hides_all(const Block& block, const Table& table) {
  const auto is_hiding = [&](float bias) { return stands_for_minus_infinity(block, bias); };
  bool all = true;
  table.for_each_row(
      [&](const float* row) { all = all && std::all_of(row, row + table.shape[columns_axis], is_hiding); });
  return all;
}

struct Visible {
  Band band;
  Table table;
};

/// Where positions count up, each threshold is a diagonal. Gives the band between them whose table does not hide all,
/// unless there are several.
std::optional<Visible> find_band(const Block& block) {
  const Index lowest = 1 - block.queries();
  const Index highest = block.keys() - 1;
  Index diagonals[] = {highest, highest};
  for (int index = 0; index < block.threshold_count; ++index) {
    const auto& [positions, bounds] = block.thresholds[index];
    if (!counts_up(positions, columns_axis, block.keys()) || !counts_up(bounds, rows_axis, block.queries())) return {};
    diagonals[index] = std::clamp(*bounds.data - *positions.data, lowest - 1, highest);
  }
  std::optional<Visible> found;
  Index first = lowest;
  for (const Index last : {std::min(diagonals[0], diagonals[1]), std::max(diagonals[0], diagonals[1]), highest}) {
    if (last < first) continue;
    const int number = (last <= diagonals[0] ? 1 : 0) + (last <= diagonals[1] ? 2 : 0);
    const Table& table = block.tables[number % (1 << block.threshold_count)];
    if (!hides_all(block, table)) {
      if (found && (found->band.last != first - 1 || found->table != table)) return {};
      if (!found) found = {{first > lowest ? std::optional(first) : std::nullopt, {}}, table};
      found->band.last = last < highest ? std::optional(last) : std::nullopt;
    }
    first = last + 1;
  }
  return found;
}

void repeat_first_row(const Block& block) {
  block.for_each_head([](const Block& head) {
    for (Index row = 1; row < head.queries(); ++row) {
      for (Index column = 0; column < head.output.shape[columns_axis]; ++column) {
        head.output.at(row, column) = head.output.at(0, column);
      }
    }
  });
}

/// Some rows at a time get their whole bias. The tables and thresholds must be one matrix each.
void attend_densely(const Block& block) {
  constexpr Index max_rows = 192;
  const Index keys = block.keys();
  std::vector<float> numbers(std::min(max_rows, block.queries()) * keys);
  for (Index first = 0; first < block.queries(); first += max_rows) {
    const Block rows = block.part(rows_axis, first, std::min(max_rows, block.queries() - first));
    for (Index row = 0; row < rows.queries(); ++row) {
      for (Index key = 0; key < keys; ++key) numbers[row * keys + key] = rows.bias_at(row, key);
    }
    // As with padding that is farther than a window from any token. Such rows all have the same weights.
    const auto start = numbers.begin();
    const bool are_alike =
        std::all_of(start, start + keys, absorbs) && std::equal(start + keys, start + rows.queries() * keys, start);
    const Block needed = are_alike ? rows.part(rows_axis, 0, 1) : rows;
    Table bias{.data = numbers.data(), .rank = 2};
    bias.shape[rows_axis] = needed.queries();
    bias.shape[columns_axis] = keys;
    bias.make_contiguous();
    needed.attend(bias);
    if (are_alike) repeat_first_row(rows);
  }
}

/// Runs again each stretch of rows that has no key worth the name in `band`.
void attend_blind_rows(const Block& block, const Band& band, const Table& table) {
  const bool is_shared = table.shape[rows_axis] == 1;
  Index key = 0;
  Index blind = 0;
  for (Index query = 0; query <= block.queries(); ++query) {
    if (query < block.queries()) {
      const Index end = band.last ? std::min(query + *band.last + 1, block.keys()) : block.keys();
      key = std::max(is_shared ? key : 0, band.first ? query + *band.first : 0);
      while (key < end && !outweighs_hidden(block, table.at(query, key))) ++key;
      if (key >= end) {
        ++blind;
        continue;
      }
    }
    if (blind > 0) attend_densely(block.part(rows_axis, query - blind, blind));
    blind = 0;
  }
}

void attend_with_fixed_thresholds(const Block& block) {
  const auto tables_vary = [&](int axis) {
    return std::ranges::any_of(block.tables, [&](const Table& table) { return table.shape[axis] > 1; });
  };
  const std::optional<Visible> visible = find_band(block);
  if (!visible) {
    block.split(tables_vary, attend_densely);
    return;
  }
  const auto& [band, table] = *visible;
  const bool is_padding = table.shape[rows_axis] == 1;
  if (!is_padding && !band.first && !band.last) {
    block.attend(table);
    return;
  }

  // With −∞, the engine leaves the padding out.
  Table bias = table;
  std::vector<float> numbers;
  if (is_padding) {
    table.for_each_row([&](const float* row) { numbers.insert(numbers.end(), row, row + bias.shape[columns_axis]); });
    const auto is_hiding = [&](float number) { return stands_for_minus_infinity(block, number); };
    std::ranges::replace_if(numbers, is_hiding, -std::numeric_limits<float>::infinity());
    bias.data = numbers.data();
    bias.make_contiguous();
  }
  block.attend(bias, band);
  const auto number = std::ranges::find(block.tables, table) - block.tables;
  block.split(tables_vary, [&](const Block& part) { attend_blind_rows(part, visible->band, part.tables[number]); });
}

}  // namespace

void attend_masked(const Block& block) {
  if (!block.tables[0] || block.keys() == 0) {
    block.attend({});
    return;
  }
  const auto thresholds_vary = [&](int axis) {
    return std::ranges::any_of(block.thresholds, [&](const Threshold& threshold) {
      return threshold.positions.shape[axis] > 1 || threshold.bounds.shape[axis] > 1;
    });
  };
  block.split(thresholds_vary, attend_with_fixed_thresholds);
}

}  // namespace headwise::ort
