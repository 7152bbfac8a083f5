// A dense layer's three products, with its bias, its activation and its bias's gradient fused in.
//
// Weights change at every step, so unlike matmul.cpp this takes b as it lies. A strip of b goes to the level-1
// cache, transposed if need be, and a block of a's rows streams past it.
#include "engine/cpu/kernels/gemm/product.h"
#include "models/layers/kernels/training.h"

namespace headwise::layers::HEADWISE_ISA {
namespace {

constexpr Index width = panel_width<float>;

/// The strip of `columns` that begins at `first`. As in the product, the last two share their vectors out.
Range strip_at(Index first, Range columns) {
  const Index vectors = ceil_div(columns.end - first, float_lanes);
  const Index taken = tile_vectors > 2 && vectors == tile_vectors + 1 ? tile_vectors - 1 : tile_vectors;
  return {first, smaller(first + taken * float_lanes, columns.end)};
}

Tile<float> tile_of(const Matrix& matrix, Index row, Index column) {
  return {matrix.row(row) + column, matrix.stride()};
}

/// A strip of b for the product to read: in `panel` if it is transposed or worth a copy, and otherwise where it lies.
Tile<float> stage_strip(const DensePlan& plan, Range depth, Range strip, Index rows, Tile<float> panel) {
  if (plan.transpose == Transpose::right) {
    const Strided transposed{reinterpret_cast<std::byte*>(plan.b.data), DType::float32, sizeof(float),
                             plan.b.stride() * Index{sizeof(float)}};
    Transfer<float>::load_rows(transposed.from(depth.begin, strip.begin), depth.size(), strip.size(), panel);
    return panel;
  }
  const Tile<float> b = tile_of(plan.b, depth.begin, strip.begin);
  // Where it lies, a strip takes half as many lines again. That matters only if it is deep and much used.
  if (depth.size() <= 64 || rows < 96) return b;
  for (Index step = 0; step < depth.size(); ++step) {
    for (Index lane = 0; lane < strip.size(); lane += float_lanes)
      store(panel.row(step) + lane, load(b.row(step) + lane));
  }
  return panel;
}

void sum_rows(Tile<float> b, Index rows, Index columns, float* sums, bool adds) {
  for (Index lane = 0; lane < columns; lane += float_lanes) {
    Floats partial[4] = {};
    in_steps<4>(rows, [&]<int Count>(Constant<Count>, Index row) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) partial[i] += load(b.row(row + i) + lane);
    });
    store_or_add(sums + lane, adds, (partial[0] + partial[1]) + (partial[2] + partial[3]));
  }
}

void multiply_block(const DensePlan& plan, Range rows, Range columns, Tile<float> panel) {
  const bool left = plan.transpose == Transpose::left;
  const Index total_depth = left ? plan.a.rows : plan.a.columns;
  // Transposed, a tile of a takes a line at each step, and shares the cache with the strip.
  const Index max_depth = left ? 160 : cpu::matmul_depth;
  const Index depth_step = ceil_div(total_depth, ceil_div(total_depth, max_depth));
  Prefetcher nothing;
  for (Index first = 0; first < total_depth; first += depth_step) {
    const Range depth{first, smaller(first + depth_step, total_depth)};
    const Tile<float> a = left ? tile_of(plan.a, first, rows.begin) : tile_of(plan.a, rows.begin, first);
    for (Range strip = strip_at(columns.begin, columns); !strip.empty(); strip = strip_at(strip.end, columns)) {
      const Tile<float> b = stage_strip(plan, depth, strip, rows.size(), panel);
      Product<float> product{a,
                             b,
                             tile_of(plan.c, rows.begin, strip.begin),
                             rows.size(),
                             depth.size(),
                             round_up(strip.size(), float_lanes)};
      if (first > 0 || plan.c.adds) {
        product.update = Update::add;
      } else if (plan.bias.data != nullptr) {
        product.update = Update::add_to_row;
        product.row = plan.bias.data + strip.begin;
      }
      if (left) {
        product.run_transposed(nothing);
      } else {
        product.run(nothing);
      }
      if (plan.b_sums.data != nullptr && rows.begin == 0) {
        sum_rows(b, depth.size(), strip.size(), plan.b_sums.data + strip.begin, first > 0 || plan.b_sums.adds);
      }
    }
  }
}

}  // namespace

void dense(const DensePlan& plan, Worker& worker) {
  const Tile<float> panel{worker.take<float>(cpu::matmul_depth * width), width};
  const Index column_blocks = ceil_div(plan.c.columns, plan.block_columns);
  for (Index task = 0; worker.next(task);) {
    const Range rows = piece(task / column_blocks, plan.block_rows, plan.c.rows);
    const Range columns = piece(task % column_blocks, plan.block_columns, plan.c.columns);
    multiply_block(plan, rows, columns, panel);
    if (plan.activated.data == nullptr) continue;
    activate(plan.activation, plan.c.slice(rows), plan.activated.slice(rows), columns);
  }
}

}  // namespace headwise::layers::HEADWISE_ISA
