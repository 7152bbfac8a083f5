#include "models/layers/sequence_ops.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace headwise::layers {
namespace {

template <class Body>
void for_each_row(const Matrix& matrix, double cost, Team& team, const Body& body) {
  for_each_block(matrix, cost, team, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) body(row);
  });
}

/// The rows of one sequence that are not padding.
struct Tokens {
  Range rows;
  const bool* present;

  template <class Body>
  void for_each(const Body& body) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (present == nullptr || present[row]) body(row);
    }
  }

  [[nodiscard]] float share() const {
    const Index count = present == nullptr ? rows.size() : std::count(present + rows.begin, present + rows.end, true);
    return count == 0 ? 0 : 1 / static_cast<float>(count);
  }
};

template <class Body>
void for_each_sequence(const Matrix& x, const bool* present, Index count, Team& team, const Body& body) {
  team.for_each(count, 2 * light_cost * static_cast<double>(x.size()),
                [&](Index sequence) { body(sequence, Tokens{piece(sequence, x.rows / count, x.rows), present}); });
}

/// Max pooling's backward pass on one sequence: each column's gradient is split among the tokens that tie for it.
void share_among_maxima(const Matrix& x, const Tokens& tokens, const float* maxima, const float* gradient,
                        const Matrix& dx) {
  constexpr Index run = 256;
  for (Index first = 0; first < x.columns; first += run) {
    const Index count = smaller(run, x.columns - first);
    std::array<float, run> shares{};
    tokens.for_each([&](Index row) {
      for (Index i = 0; i < count; ++i) shares[i] += x.row(row)[first + i] == maxima[first + i] ? 1.0F : 0.0F;
    });
    for (Index i = 0; i < count; ++i) shares[i] = gradient[first + i] / shares[i];
    tokens.for_each([&](Index row) {
      for (Index i = 0; i < count; ++i) {
        dx.row(row)[first + i] += x.row(row)[first + i] == maxima[first + i] ? shares[i] : 0.0F;
      }
    });
  }
}

}  // namespace

SinusoidTable::SinusoidTable(Index length, Index width, Watch& watch) : table_{nullptr, length, width} {
  memory_ = Buffer<float>::zeros(table_.size());
  table_.data = memory_.data();
  const Sinusoids sinusoids(width, Rotary{}.base);
  for (Index position = 0; position < length; ++position) {
    sinusoids.write(position, table_.row(position));
    watch.advance(width);
  }
}

void embed(const Matrix& table, const std::int32_t* ids, const Matrix& y, Team& team) {
  for_each_row(y, light_cost, team, [&](Index row) { std::copy_n(table.row(ids[row]), y.columns, y.row(row)); });
}

void add_positions(const Matrix& x, const Matrix& table, Index length, const Matrix& y, Team& team) {
  for_each_sequence(x, nullptr, x.rows / length, team, [&](Index, const Tokens& tokens) {
    kernels().add(x.row(tokens.rows.begin), table.data, y.row(tokens.rows.begin), length * x.stride());
  });
}

void rotate(const Matrix& heads, const Matrix& sinusoids, Index length, Rotation rotation, Team& team) {
  for_each_row(heads, 2 * light_cost, team, [&](Index row) {
    rotate_token(heads.row(row), heads.columns, sinusoids.columns, {}, sinusoids.row(row % length), rotation);
  });
}

void pool(Pooling pooling, const Matrix& x, const bool* present, const Matrix& y, Team& team) {
  const Index columns = x.columns;
  for_each_sequence(x, present, y.rows, team, [&](Index sequence, const Tokens& tokens) {
    float* result = y.row(sequence);
    const float share = tokens.share();
    std::fill_n(result, columns, pooling == Pooling::max && share > 0 ? -INFINITY : 0.0F);
    tokens.for_each([&](Index row) {
      const float* token = x.row(row);
      if (pooling == Pooling::average) {
        for (Index i = 0; i < columns; ++i) result[i] += token[i] * share;
      } else {
        for (Index i = 0; i < columns; ++i)
          result[i] = token[i] > result[i] || std::isnan(token[i]) ? token[i] : result[i];
      }
    });
  });
}

void pool_backward(Pooling pooling, const Matrix& x, const bool* present, const Matrix& y, const Matrix& dy,
                   const Destination& dx, Team& team) {
  const Index columns = x.columns;
  for_each_sequence(x, present, y.rows, team, [&](Index sequence, const Tokens& tokens) {
    const float* gradient = dy.row(sequence);
    if (!dx.adds) std::fill(dx.row(tokens.rows.begin), dx.row(tokens.rows.end), 0.0F);
    if (pooling == Pooling::max) {
      share_among_maxima(x, tokens, y.row(sequence), gradient, dx);
      return;
    }
    const float share = tokens.share();
    tokens.for_each([&](Index row) {
      float* token = dx.row(row);
      for (Index i = 0; i < columns; ++i) token[i] += gradient[i] * share;
    });
  });
}

void reshape(const Matrix& x, const Destination& y, Team& team) {
  const Index run = smaller(x.columns, y.columns);
  for_each_row(y, light_cost, team, [&](Index row) {
    for (Index column = 0; column < y.columns; column += run) {
      const Index at = row * y.columns + column;
      const float* from = x.row(at / x.columns) + at % x.columns;
      float* to = y.row(row) + column;
      for (Index i = 0; i < run; ++i) to[i] = y.adds ? to[i] + from[i] : from[i];
    }
  });
}

}  // namespace headwise::layers
