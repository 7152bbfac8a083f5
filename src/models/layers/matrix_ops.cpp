#include "models/layers/matrix_ops.h"

#include <algorithm>

namespace headwise::layers {
namespace {

Norm slice(const Norm& norm, Range rows) { return {norm.x.slice(rows), norm.moments.slice(rows), norm.scale}; }

}  // namespace

void multiply(DensePlan plan, Team& team) {
  const Index rows = plan.c.rows;
  const Index columns = plan.c.columns;
  const Index depth = plan.transpose == Transpose::left ? plan.a.rows : plan.a.columns;
  if (rows == 0 || depth == 0) return;
  const double cost = 2 * static_cast<double>(rows + 8) * static_cast<double>(depth) * static_cast<double>(columns);
  const Index threads = team.threads_for(cost);
  // A block of a's rows stays in the level-2 cache, and is a multiple of every register tile's height.
  plan.block_rows = round_up(ceil_div(rows, ceil_div(rows, depth <= 128 ? 528 : 264)), 24);
  const Index row_blocks = ceil_div(rows, plan.block_rows);
  const Index column_blocks = larger(ceil_div(columns, 288), threads > 1 ? ceil_div(4 * threads, row_blocks) : 1);
  // Whole strips and whole cache lines on every instruction set, so that no two threads write to one line.
  plan.block_columns = round_up(ceil_div(columns, column_blocks), 48);
  team.run(row_blocks * ceil_div(columns, plan.block_columns), cost,
           [&](Worker& worker) { kernels().dense(plan, worker); });
}

void copy(const Matrix& source, const Destination& destination, Team& team) {
  if (destination.adds) {
    add(source, destination, destination, team);
    return;
  }
  for_each_block(source, light_cost, team, [&](Range rows) {
    std::copy(source.row(rows.begin), source.row(rows.end), destination.row(rows.begin));
  });
}

void add(const Matrix& a, const Matrix& b, const Matrix& sum, Team& team) {
  for_each_block(a, light_cost, team, [&](Range rows) {
    kernels().add(a.row(rows.begin), b.row(rows.begin), sum.row(rows.begin), a.slice(rows).size());
  });
}

void activate(Activation function, const Matrix& x, const Matrix& y, Team& team) {
  for_each_block(x, exponential_cost, team, [&](Range rows) {
    if (function == Activation::softmax) {
      kernels().softmax(x.slice(rows), y.slice(rows), 1, {});
    } else {
      kernels().activate(function, x.slice(rows), y.slice(rows), {0, x.columns});
    }
  });
}

void activate_backward(Activation function, const Matrix& x, const Matrix& y, const Matrix& dy, const Destination& dx,
                       Team& team) {
  for_each_block(dy, exponential_cost, team, [&](Range rows) {
    kernels().activate_backward(function, x.slice(rows), y.slice(rows), dy.slice(rows), dx.slice(rows));
  });
}

void drop(const Dropout& dropout, const Matrix& x, const Destination& y, Team& team) {
  for_each_block(x, exponential_cost, team, [&](Range rows) {
    Dropout block = dropout;
    block.first_query = rows.begin;
    kernels().drop(block, x.slice(rows), y.slice(rows));
  });
}

void normalize(const Norm& norm, const Matrix& first_term, const Matrix& second_term, const Matrix& shift,
               double epsilon, const Matrix& y, Team& team) {
  for_each_block(y, 3 * light_cost, team, [&](Range rows) {
    kernels().normalize(slice(norm, rows), first_term.slice(rows), second_term.slice(rows), shift,
                        static_cast<float>(epsilon), y.slice(rows));
  });
}

void normalize_backward(const Norm& norm, const Matrix& dy, const Destination& dx, const Destination& dscale,
                        const Destination& dshift, Team& team) {
  constexpr Index strip = 64;
  team.for_each(ceil_div(dscale.columns, strip), light_cost * static_cast<double>(dy.size()), [&](Index index) {
    kernels().norm_weight_gradients(norm, dy, piece(index, strip, dy.columns), dscale, dshift);
  });
  if (dx.data == nullptr) return;
  for_each_block(dy, 3 * light_cost, team,
                 [&](Range rows) { kernels().normalize_backward(slice(norm, rows), dy.slice(rows), dx.slice(rows)); });
}

}  // namespace headwise::layers
