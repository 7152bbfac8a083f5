// The trainer's layers that know where a token stands in its sequence. Matrices hold whole sequences in turn.
#pragma once

#include <cstdint>

#include "core/memory.h"
#include "nn/matrix_ops.h"
#include "nn/rotary.h"
#include "nn/settings.h"

namespace headwise::nn {

/// Row p holds sin(p·f) and cos(p·f) in turn, for the frequencies f = 10000^(−2i/width). It serves as sinusoidal
/// positions, and as the angles of rotary ones.
class Sinusoids {
 public:
  Sinusoids(Index length, Index width);

  [[nodiscard]] const Matrix& table() const { return table_; }

 private:
  Floats memory_;
  Matrix table_;
};

void embed(const Matrix& table, const std::int32_t* ids, const Matrix& y, Team& team);

void add_positions(const Matrix& x, const Matrix& table, Index length, const Matrix& y, Team& team);

/// Turns the halves of each head, which is as wide as `sinusoids`, in place.
void rotate(const Matrix& heads, const Matrix& sinusoids, Index length, Turn turn, Team& team);

/// `present` has a flag for each row of x, and null means all. A sequence with no token present gives zeros.
void pool(Pooling pooling, const Matrix& x, const bool* present, const Matrix& y, Team& team);

/// Equal maxima share the gradient.
void pool_backward(Pooling pooling, const Matrix& x, const bool* present, const Matrix& y, const Matrix& dy,
                   const Destination& dx, Team& team);

/// The same numbers in the same order, in rows of another width.
void reshape(const Matrix& x, const Destination& y, Team& team);

}  // namespace headwise::nn
