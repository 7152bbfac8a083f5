#include "cpu/kernels/product.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

/// Rows × Vectors sums, held in registers for the whole depth.
template <class T, bool Transposed, int Rows, int Vectors>
HEADWISE_INLINE void register_tile(const Product<T>& product, const T* a, const T* b, T* c, const T* factors) {
  const Index a_stride = product.a.stride;
  const Index b_stride = product.b.stride;
  Vec<T> sums[Rows][Vectors];
  HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
    HEADWISE_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = Vec<T>{};
  }
  const auto step = [&](Index ahead) HEADWISE_LAMBDA {
    Vec<T> right[Vectors];
    HEADWISE_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * lanes<T>);
    HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec<T> left = splat(Transposed ? a[row] : a[row * a_stride + ahead]);
      HEADWISE_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add(left, right[v], sums[row][v]);
    }
    b += b_stride;
    if (Transposed) a += a_stride;
  };
  Index left = product.depth;
  for (; left >= 4; left -= 4, a += Transposed ? 0 : 4) {
    HEADWISE_UNROLL for (Index ahead = 0; ahead < 4; ++ahead) step(ahead);
  }
  for (; left > 0; --left, a += Transposed ? 0 : 1) step(0);

  const Index c_stride = product.c.stride;
  const auto finish = [&](const auto& combine) HEADWISE_LAMBDA {
    HEADWISE_UNROLL for (int row = 0; row < Rows; ++row, c += c_stride) {
      HEADWISE_UNROLL for (int v = 0; v < Vectors; ++v) store(c + v * lanes<T>, combine(v * lanes<T>, sums[row][v]));
    }
  };
  if (product.update == Update::overwrite) {
    finish([](Index, Vec<T> sum) HEADWISE_LAMBDA { return sum; });
  } else if (product.update == Update::add) {
    finish([&](Index column, Vec<T> sum) HEADWISE_LAMBDA { return load(c + column) + sum; });
  } else {
    finish([&](Index column, Vec<T> sum) HEADWISE_LAMBDA { return multiply_add(load(c + column), load(factors + column), sum); });
  }
}

/// Tiles of height Rows down one strip of columns, for as long as they leave a remainder that is not too short to
/// hide the latency of a multiply-add. Shorter tiles take the rest.
template <class T, bool Transposed, int Rows, int Vectors>
[[gnu::noinline]] void strip(const Product<T>& product, Index row, Index column, Lookahead& lookahead) {
  constexpr int shortest_good = 4;
  const T* b = product.b.data + column;
  const T* factors = product.factors != nullptr ? product.factors + column : nullptr;
  for (Index left = product.rows - row; left >= Rows; left -= Rows, row += Rows) {
    if (Rows > shortest_good && left > Rows && left < Rows + shortest_good) break;
    lookahead.advance(product.depth * Rows * Vectors);
    register_tile<T, Transposed, Rows, Vectors>(product, Transposed ? product.a.data + row : product.a.row(row), b,
                                                product.c.row(row) + column, factors);
  }
  if constexpr (Rows > 1) {
    if (row < product.rows) strip<T, Transposed, Rows - 1, Vectors>(product, row, column, lookahead);
  }
}

template <class T, bool Transposed>
HEADWISE_INLINE void run_strips(const Product<T>& product, Lookahead& lookahead) {
  Index column = 0;
  for (; column + panel_width<T> <= product.width; column += panel_width<T>) {
    strip<T, Transposed, tile_rows, tile_vectors>(product, 0, column, lookahead);
  }
  if (column < product.width) strip<T, Transposed, 8, tile_vectors / 2>(product, 0, column, lookahead);
}

}  // namespace

template <class T>
void Product<T>::run(Lookahead& lookahead) const {
  run_strips<T, false>(*this, lookahead);
}

template <class T>
void Product<T>::run_transposed(Lookahead& lookahead) const {
  run_strips<T, true>(*this, lookahead);
}

template struct Product<float>;
template struct Product<double>;

}  // namespace headwise::cpu::HEADWISE_ISA
