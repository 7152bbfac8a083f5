#pragma once

#include <functional>

#include "core/team.h"
#include "headwise/multi_head_attention.h"

namespace headwise::nn {

enum class Turn : std::uint8_t { forward, back };

template <class T>
void turn_pair(T& first, T& second, T cosine, T sine) {
  const T turned = first * cosine - second * sine;
  second = second * cosine + first * sine;
  first = turned;
}

/// Turns each head's features in place. `tokens` is contiguous [..., length, heads × head size], float32 or
/// float64, and `first_position` gives the position of each batch entry's first token.
void rotate(const MutableTensorView& tokens, Index head_size, const Rotary& rotary,
            const std::function<Index(Index entry)>& first_position, Turn turn, Team& team);

}  // namespace headwise::nn
