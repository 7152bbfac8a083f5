#include "nn/rotary.h"

#include <array>
#include <cmath>

#include "core/views.h"

namespace headwise::nn {
namespace {

using PerPair = std::array<double, max_head_size / 2>;

/// Pair i is features i·Step and i·Step + `gap` of a head.
template <class T, Index Step>
void turn_head(T* head, Index pairs, Index gap, const T* cosines, const T* sines) {
  for (Index pair = 0; pair < pairs; ++pair) {
    turn_pair(head[pair * Step], head[pair * Step + gap], cosines[pair], sines[pair]);
  }
}

template <class T>
void turn_token(T* token, Index width, Index head_size, const Rotary& rotary, const PerPair& frequencies,
                double position) {
  const Index pairs = rotary.width.value_or(head_size) / 2;
  std::array<T, max_head_size / 2> cosines;
  std::array<T, max_head_size / 2> sines;
  // Angles in float64: in float32 they are off by 0.004 at position 100,000.
  for (Index pair = 0; pair < pairs; ++pair) {
    cosines[pair] = static_cast<T>(std::cos(position * frequencies[pair]));
    sines[pair] = static_cast<T>(std::sin(position * frequencies[pair]));
  }
  for (T* head = token; head < token + width; head += head_size) {
    if (rotary.pairing == RotaryPairing::halves) {
      turn_head<T, 1>(head, pairs, pairs, cosines.data(), sines.data());
    } else {
      turn_head<T, 2>(head, pairs, 1, cosines.data(), sines.data());
    }
  }
}

}  // namespace

void rotate(const MutableTensorView& tokens, Index head_size, const Rotary& rotary,
            const std::function<Index(Index entry)>& first_position, Turn turn, Team& team) {
  const Index pairs = rotary.width.value_or(head_size) / 2;
  PerPair frequencies{};
  for (Index pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(rotary.base, -static_cast<double>(pair) / static_cast<double>(pairs));
    frequencies[pair] = turn == Turn::forward ? frequency : -frequency;
  }
  const Index length = tokens.shape[-2];
  const Index width = tokens.shape[-1];
  const Index count = element_count(leading(tokens.shape, 1));
  team.for_each(count, static_cast<double>(count * (1000 * pairs + 16 * width)), [&](Index token) {
    const auto position = static_cast<double>(first_position(token / length) + token % length);
    if (tokens.dtype == DType::float64) {
      turn_token(static_cast<double*>(tokens.data) + token * width, width, head_size, rotary, frequencies, position);
    } else {
      turn_token(static_cast<float*>(tokens.data) + token * width, width, head_size, rotary, frequencies, position);
    }
  });
}

}  // namespace headwise::nn
