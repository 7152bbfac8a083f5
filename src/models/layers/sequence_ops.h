// The trainer's layers that know where a token stands in its sequence. Matrices hold whole sequences in turn.
#pragma once

#include <cstdint>

#include "engine/core/buffer.h"
#include "engine/core/watch.h"
#include "engine/layer/rotary.h"
#include "models/layers/matrix_ops.h"
#include "models/layers/settings.h"

namespace headwise::layers {

/// Row p holds the Sinusoids of position p, so that a step computes none. For sinusoidal and for rotary positions.
class SinusoidTable {
 public:
  SinusoidTable(Index length, Index width, Watch& watch);

  [[nodiscard]] const Matrix& table() const { return table_; }

 private:
  Buffer<float> memory_;
  Matrix table_;
};

void embed(const Matrix& table, const std::int32_t* ids, const Matrix& y, Team& team);

void add_positions(const Matrix& x, const Matrix& table, Index length, const Matrix& y, Team& team);

/// Rotates the halves of each head, which is as wide as `sinusoids`, in place.
void rotate(const Matrix& heads, const Matrix& sinusoids, Index length, Rotation rotation, Team& team);

/// `present` has a flag for each row of x, and null means all. A sequence with no token present gives zeros.
void pool(Pooling pooling, const Matrix& x, const bool* present, const Matrix& y, Team& team);

/// Equal maxima share the gradient.
void pool_backward(Pooling pooling, const Matrix& x, const bool* present, const Matrix& y, const Matrix& dy,
                   const Destination& dx, Team& team);

/// The same numbers in the same order, in rows of another width.
void reshape(const Matrix& x, const Destination& y, Team& team);

}  // namespace headwise::layers
