#include "block.h"

#include <cmath>
#include <numeric>

#include "tasks.h"

namespace headwise::ort {
namespace {

/// This many queries share each read of a key.
constexpr int tile_rows = 4;
/// One vector of the baseline instruction set, which the plug-in is built for.
constexpr int lanes = 4;

/// Makes the numbers of each row adjacent, in `storage` if they are not yet.
void pack_rows(View<const float>& view, std::vector<float>& storage) {
  const Index stride = view.strides[columns_axis];
  if (stride == 1) return;
  storage.reserve(view.count());
  view.for_each_row([&](const float* row) {
    for (Index column = 0; column < view.shape[columns_axis]; ++column) storage.push_back(row[column * stride]);
  });
  view.data = storage.data();
  view.make_contiguous();
}

std::array<float, tile_rows> dot_products(const std::array<const float*, tile_rows>& rows, const float* key,
                                          Index size) {
  // Separate sums let the compiler use vectors without reordering any addition. Unrolled, they stay in registers.
  float sums[tile_rows][lanes] = {};
  Index column = 0;
  for (; column + lanes <= size; column += lanes) {
#pragma GCC unroll 4
    for (int row = 0; row < tile_rows; ++row) {
      for (int lane = 0; lane < lanes; ++lane) sums[row][lane] += rows[row][column + lane] * key[column + lane];
    }
  }
  std::array<float, tile_rows> products{};
  for (int row = 0; row < tile_rows; ++row) {
    const float rest = std::inner_product(key + column, key + size, rows[row] + column, 0.0F);
    products[row] = std::accumulate(sums[row], sums[row] + lanes, rest);
  }
  return products;
}

/// For one head and at most `tile_rows` queries. The bias is the block's first table.
void write_scores(const Block& tile, float* scores) {
  std::array<const float*, tile_rows> rows{};
  for (Index row = 0; row < tile_rows; ++row) {
    rows[row] = tile.q.data + std::min(row, tile.queries() - 1) * tile.q.strides[rows_axis];
  }
  const View<const float>& bias = tile.tables[0];
  const auto keys = tile.k.as<const float>();
  for (Index key = 0; key < tile.keys(); ++key) {
    const auto products = dot_products(rows, keys.row(key), tile.q.shape[columns_axis]);
    for (Index row = 0; row < tile.queries(); ++row) {
      double score = tile.scale * products[row];
      if (tile.softcap > 0) score = tile.softcap * std::tanh(score / tile.softcap);
      scores[row * tile.keys() + key] = static_cast<float>(score) + (bias ? bias.at(row, key) : 0.0F);
    }
  }
}

}  // namespace

std::vector<float> scores_of(const Block& block, const View<const float>& bias) {
  Block packed = block;
  std::vector<float> queries;
  std::vector<float> keys;
  pack_rows(packed.q, queries);
  auto k = block.k.as<const float>();
  pack_rows(k, keys);
  packed.k = k.as<const std::byte>();
  packed.tables[0] = bias;
  std::vector<Block> heads;
  packed.for_each_head([&](const Block& head) { heads.push_back(head); });
  std::vector<float> scores(heads.size() * block.queries() * block.keys());
  const Index tiles = (block.queries() + tile_rows - 1) / tile_rows;
  for_each_task(*block.context, tiles * std::ssize(heads), [&](Index tile) {
    const Index first = tile % tiles * tile_rows;
    write_scores(heads[tile / tiles].part(rows_axis, first, std::min<Index>(tile_rows, block.queries() - first)),
                 scores.data() + (tile / tiles * block.queries() + first) * block.keys());
  });
  return scores;
}

}  // namespace headwise::ort
