// Activations, dropout and sums, forward and backward, on padded rows of float32. Only the softmax looks beyond one
// element. A dense layer runs its activation on each block while that is in the cache.
#include "engine/cpu/kernels/simd/elementary.h"
#include "models/layers/kernels/training.h"

namespace headwise::layers::HEADWISE_ISA {
namespace {

HEADWISE_INLINE Floats logistic(Floats x) {
  const Floats small = exponential(-absolute(x));
  return (x < 0.0F ? small : splat(1.0F)) / (small + 1.0F);
}

struct Gaussian {
  Floats cumulative, density;
};

/// By formula 7.1.26 of Abramowitz and Stegun, whose error is under 1e-7 here.
HEADWISE_INLINE Gaussian gaussian(Floats x) {
  constexpr float fit[] = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  constexpr auto root_two = std::numbers::sqrt2_v<float>;
  const Floats bell = exponential(x * x * -0.5F);
  const Floats t = 1.0F / multiply_add(absolute(x), splat(0.3275911F / root_two), splat(1.0F));
  Floats series = splat(fit[0]);
  HEADWISE_UNROLL for (int term = 1; term < 5; ++term) series = multiply_add(series, t, splat(fit[term]));
  const Floats tail = series * t * bell * 0.5F;
  return {x < 0.0F ? tail : 1.0F - tail, bell * (std::numbers::inv_sqrtpi_v<float> / root_two)};
}

template <class Function>
void map(Matrix x, Matrix y, Range columns, const Function& function) {
  for (Index row = 0; row < x.rows; ++row) {
    const float* from = x.row(row);
    float* to = y.row(row);
    for_each_vector(columns, [&](Index column, auto inside)
                                 HEADWISE_LAMBDA { store(to + column, inside(function(load(from + column)))); });
  }
}

/// dx = dy · slope(saved)
template <class Slope>
void chain(Matrix saved, Matrix dy, Destination dx, const Slope& slope) {
  for (Index first = 0; first < dy.size(); first += dy.stride()) {
    for (Index at = first; at < first + dy.columns; at += float_lanes) {
      store_or_add(dx.data + at, dx.adds, load(dy.data + at) * slope(load(saved.data + at)));
    }
  }
}

/// dx = y · (dy − Σ y·dy)
void softmax_backward(Matrix y, Matrix dy, Destination dx) {
  for (Index first = 0; first < y.size(); first += y.stride()) {
    Floats dot{};
    for (Index at = first; at < first + y.columns; at += float_lanes) {
      dot = multiply_add(load(y.data + at), load(dy.data + at), dot);
    }
    dot = sum_of_lanes(dot);
    for (Index at = first; at < first + y.columns; at += float_lanes) {
      store_or_add(dx.data + at, dx.adds, load(y.data + at) * (load(dy.data + at) - dot));
    }
  }
}

}  // namespace

void activate(Activation function, Matrix x, Matrix y, Range columns) {
  switch (function) {
    case Activation::relu:
      map(x, y, columns, [](Floats v) HEADWISE_LAMBDA { return maximum(Floats{}, v); });
      break;
    case Activation::gelu:
      map(x, y, columns, [](Floats v) HEADWISE_LAMBDA { return v * gaussian(v).cumulative; });
      break;
    case Activation::tanh:
      map(x, y, columns, [](Floats v) HEADWISE_LAMBDA { return hyperbolic_tangent(v); });
      break;
    case Activation::sigmoid:
      map(x, y, columns, [](Floats v) HEADWISE_LAMBDA { return logistic(v); });
      break;
    case Activation::swish:
      map(x, y, columns, [](Floats v) HEADWISE_LAMBDA { return v * logistic(v); });
      break;
    default:
      map(x, y, columns, [](Floats v) HEADWISE_LAMBDA { return v; });
      break;
  }
}

void activate_backward(Activation function, Matrix x, Matrix y, Matrix dy, Destination dx) {
  switch (function) {
    case Activation::linear:
      chain(y, dy, dx, [](Floats) HEADWISE_LAMBDA { return splat(1.0F); });
      break;
    case Activation::relu:
      chain(y, dy, dx, [](Floats v) HEADWISE_LAMBDA { return v > 0.0F ? splat(1.0F) : Floats{}; });
      break;
    case Activation::gelu:
      chain(x, dy, dx, [](Floats v) HEADWISE_LAMBDA {
        const Gaussian normal = gaussian(v);
        return multiply_add(v, normal.density, normal.cumulative);
      });
      break;
    case Activation::tanh:
      chain(y, dy, dx, [](Floats v) HEADWISE_LAMBDA { return 1.0F - v * v; });
      break;
    case Activation::sigmoid:
      chain(y, dy, dx, [](Floats v) HEADWISE_LAMBDA { return v * (1.0F - v); });
      break;
    case Activation::swish:
      chain(x, dy, dx, [](Floats v) HEADWISE_LAMBDA {
        const Floats gate = logistic(v);
        return gate * (1.0F + v * (1.0F - gate));
      });
      break;
    case Activation::softmax:
      softmax_backward(y, dy, dx);
      break;
  }
}

void softmax(Matrix x, Matrix y, float factor, Matrix log_sums) {
  const Range columns{0, x.columns};
  for (Index row = 0; row < x.rows; ++row) {
    const float* from = x.row(row);
    float* to = y.row(row);
    Floats largest = splat(minus_infinity<float>);
    for_each_vector(columns, [&](Index column, auto inside) HEADWISE_LAMBDA {
      largest = maximum(largest, inside(load(from + column), minus_infinity<float>));
    });
    largest = maximum_of_lanes(largest);
    Floats sum{};
    for_each_vector(columns, [&](Index column, auto inside) HEADWISE_LAMBDA {
      const Floats power = exponential(inside(load(from + column) - largest, minus_infinity<float>));
      store(to + column, power);
      sum += power;
    });
    sum = sum_of_lanes(sum);
    const Floats share = factor / sum;
    for_each_vector(columns, [&](Index column, auto inside)
                                 HEADWISE_LAMBDA { store(to + column, inside(load(to + column) * share)); });
    if (log_sums.data != nullptr) *log_sums.row(row) = largest[0] + __builtin_logf(sum[0]);
  }
}

void add(const float* a, const float* b, float* sum, Index count) {
  for (Index at = 0; at < count; at += float_lanes) store(sum + at, load(a + at) + load(b + at));
}

void drop(const Dropout& dropout, Matrix x, Destination y) {
  constexpr Index run = 256;
  const auto kept_scale = static_cast<float>(dropout.kept_scale);
  const std::int32_t last_dropped = dropout.last_dropped;
  std::uint32_t column_hashes[run];
  for (Index first = 0; first < x.columns; first += run) {
    const Index count = round_up(smaller(run, x.columns - first), float_lanes);
    for (Index column = 0; column < count; ++column) column_hashes[column] = dropout.key_hash(first + column);
    for (Index row = 0; row < x.rows; ++row) {
      const std::uint64_t hash = dropout.row_hash(0, 0, row);
      const Words high = Words{} + static_cast<std::uint32_t>(hash >> 32U);
      const float* from = x.row(row) + first;
      float* to = y.row(row) + first;
      for (Index column = 0; column < count; column += float_lanes) {
        // The draw is symmetric in the row's low word and the column's hash, so columns can take the lanes.
        const auto hashes = read<Words>(reinterpret_cast<const std::byte*>(column_hashes + column));
        const Words draws = Dropout::draw(hashes, high, static_cast<std::uint32_t>(hash));
        const auto kept = bits_as<Vec<float, std::int32_t>>(draws) > last_dropped;
        store_or_add(to + column, y.adds, kept ? load(from + column) * kept_scale : Floats{});
      }
    }
  }
}

}  // namespace headwise::layers::HEADWISE_ISA
