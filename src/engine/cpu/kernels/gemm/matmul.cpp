// c = a·b + addend with b packed, on the same register tile as attention.
//
// One panel of b stays in the level-1 cache while a block of a's rows streams past it from level 2.
#include "engine/cpu/kernels/gemm/product.h"
#include "engine/cpu/kernels/kernels.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
void matmul(const MatmulPlan& plan, Worker& worker) {
  constexpr Index width = panel_width<T>;
  const Tile<T> scratch = take_padded<T>(worker, plan.block_rows, smaller(matmul_depth, plan.depth));
  const Tile<T> sums = take_padded<T>(worker, plan.block_rows, plan.block_columns);
  const Index column_blocks = ceil_div(plan.columns, plan.block_columns);
  const auto rows_of = [&](Index task) { return piece(task / column_blocks, plan.block_rows, plan.rows); };
  const auto columns_of = [&](Index task) { return piece(task % column_blocks, plan.block_columns, plan.columns); };
  T* const packed = reinterpret_cast<T*>(const_cast<std::byte*>(plan.packed_b));
  Prefetcher prefetcher;

  for (Index task = 0; worker.next(task);) {
    const Range rows = rows_of(task);
    const Range columns = columns_of(task);
    Transfer<T>::load_rows(plan.addend.from(rows.begin, columns.begin), rows.size(), columns.size(), sums);
    for (Index first = 0; first < plan.depth; first += matmul_depth) {
      const Index depth = smaller(matmul_depth, plan.depth - first);
      const Tile<T> a = Transfer<T>::stage(plan.a.from(rows.begin, first), rows.size(), depth, scratch);
      for (Index column = columns.begin; column < columns.end; column += width) {
        T* panel = packed + column * plan.depth + first * width;
        prefetcher.clear();
        if (column + width < columns.end) {
          prefetcher.add({reinterpret_cast<std::byte*>(panel + width * plan.depth), dtype_of<T>(), 0, sizeof(T)}, 1,
                         depth * width);
        }
        prefetcher.spread_over(rows.size() * depth * tile_vectors);
        const Index used = round_up(smaller(width, columns.end - column), lanes<T>);
        Product<T>{a, {panel, width}, sums.from(0, column - columns.begin), rows.size(), depth, used, Update::add}.run(
            prefetcher);
      }
    }
    Transfer<T>::store_rows(sums, rows.size(), columns.size(), 1, plan.c.from(rows.begin, columns.begin));
  }
}

template void matmul<float>(const MatmulPlan&, Worker&);
template void matmul<double>(const MatmulPlan&, Worker&);

}  // namespace headwise::cpu::HEADWISE_ISA
