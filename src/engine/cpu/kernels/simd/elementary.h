// The exponential and tanh, on vectors.
#pragma once

#include <numbers>

#include "engine/cpu/kernels/simd/simd.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Splits x ≤ 0 as e^x = power · e^r with |r| ≤ ½ ln 2, and leaves r in x. The power is exactly 0 where e^x would
/// be denormal, −∞ included. NaN stays in r.
template <class T>
HEADWISE_INLINE Vec<T> split_power_of_two(Vec<T>& x) {
  constexpr bool single = sizeof(T) == 4;
  using Bits = Vec<T, std::conditional_t<single, std::uint32_t, std::uint64_t>>;
  constexpr double ln2 = std::numbers::ln2;
  constexpr int exponent_bias = single ? 127 : 1023;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the lowest bits.
  const Vec<T> rounder = splat(static_cast<T>((single ? 0x1.8p23 : 0x1.8p52) + exponent_bias));
  x = maximum(splat(static_cast<T>(-exponent_bias * ln2)), x);
  const Vec<T> rounded = multiply_add(x, splat(static_cast<T>(1 / ln2)), rounder);
  const Vec<T> n = rounded - rounder;
  if constexpr (single) {
    x = multiply_add(n, splat(static_cast<T>(-ln2)), x);
  } else {
    constexpr double ln2_high = 0x1.62e42feep-1;  // NOLINT(modernize-use-std-numbers): its leading bits alone
    constexpr double ln2_low = 1.9082149292705877e-10;
    x = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
  }
  return bits_as<Vec<T>>(bits_as<Bits>(rounded) << (single ? 23U : 52U));
}

/// (e^r − 1)/r, from Taylor's series.
template <class T>
HEADWISE_INLINE Vec<T> expm1_over_r(Vec<T> r) {
  constexpr int terms = sizeof(T) == 4 ? 7 : 13;
  double coefficient = 1;
  HEADWISE_UNROLL for (int term = 2; term <= terms; ++term) coefficient /= term;
  Vec<T> sum = splat(static_cast<T>(coefficient));
  HEADWISE_UNROLL for (int term = terms; term > 1; --term) {
    coefficient *= term;
    sum = multiply_add(sum, r, splat(static_cast<T>(coefficient)));
  }
  return sum;
}

/// Replaces each x ≤ 0 with e^x: exactly 1 at 0, and exactly 0 at −∞. Several vectors go in step, since one alone
/// is a long chain of dependent instructions.
template <class T, int Count>
HEADWISE_INLINE void exponentials(Vec<T>* x) {
  Vec<T> power[Count];
  Vec<T> series[Count];
  HEADWISE_UNROLL for (int i = 0; i < Count; ++i) power[i] = split_power_of_two<T>(x[i]);
  if constexpr (sizeof(T) == 4) {
    // A minimax fit of (e^r − 1)/r, which gives e^r a relative error of 9e-8.
    constexpr float fit[] = {0.00829030667F, 0.0418979749F, 0.166676372F, 0.499991506F, 0.999999702F};
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) series[i] = splat(fit[0]);
    HEADWISE_UNROLL for (int term = 1; term < 5; ++term) {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) series[i] = multiply_add(series[i], x[i], splat(fit[term]));
    }
  } else {
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) series[i] = expm1_over_r<T>(x[i]);
  }
  HEADWISE_UNROLL for (int i = 0; i < Count; ++i) x[i] = multiply_add(series[i], x[i] * power[i], power[i]);
}

/// e^x = 2^⌊t⌋ · 2^(t − ⌊t⌋) with t = x·log₂e. AVX-512 has an instruction for each factor, which saves a quarter of
/// the work. The rounding of t costs more digits than above, so this is for weights that become bfloat16.
template <int Count>
HEADWISE_INLINE void exponentials_by_scaling(Vec<float>* x) {
#if defined(HEADWISE_ISA_avx512)
  // A minimax fit of 2^f on [0, 1], with a relative error of 9e-8.
  constexpr float fit[] = {0.00186713017F, 0.00901702978F, 0.0557999127F,
                           0.240164444F,   0.693151295F,   1};  // NOLINT(modernize-use-std-numbers)
  Vec<float> fraction[Count];
  Vec<float> series[Count];
  HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
    x[i] *= std::numbers::log2e_v<float>;
    fraction[i] = _mm512_maskz_reduce_ps(0xffff, x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    series[i] = splat(fit[0]);
  }
  HEADWISE_UNROLL for (int term = 1; term < 6; ++term) {
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) series[i] = multiply_add(series[i], fraction[i], splat(fit[term]));
  }
  HEADWISE_UNROLL for (int i = 0; i < Count; ++i) x[i] = _mm512_maskz_scalef_ps(0xffff, series[i], x[i]);
#else
  exponentials<float, Count>(x);
#endif
}

template <class V>
HEADWISE_INLINE V exponential(V x) {
  exponentials<Scalar<V>, 1>(&x);
  return x;
}

/// Calls `body(index, e^(score − shift))` for `count` vectors of scores, `stride` elements apart, in order.
template <class T, class Body>
HEADWISE_INLINE void for_each_exponential(const T* scores, Index stride, Index count, Vec<T> shift, const Body& body) {
  in_steps<4>(count, [&]<int Count>(Constant<Count>, Index first) HEADWISE_LAMBDA {
    Vec<T> x[Count];
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) x[i] = load(scores + (first + i) * stride) - shift;
    exponentials<T, Count>(x);
    HEADWISE_UNROLL for (int i = 0; i < Count; ++i) body(first + i, x[i]);
  });
}

/// Through e^x − 1, which keeps the relative error small near 0, where a soft cap multiplies it back up.
template <class V>
HEADWISE_INLINE V hyperbolic_tangent(V x) {
  using T = Scalar<V>;
  V r = absolute(x) * T{-2};
  const V power = split_power_of_two<T>(r);
  const V expm1 = multiply_add(expm1_over_r<T>(r), r * power, power - T{1});
  const V negative = expm1 / (expm1 + T{2});
  return x < T{0} ? negative : -negative;
}

struct VectorTanh {
  template <class V>
  HEADWISE_INLINE V operator()(V x) const {
    return hyperbolic_tangent(x);
  }
};

/// What to subtract from scores whose maximum is `largest`. A row that is all hidden must not get −∞ − (−∞).
template <class V>
HEADWISE_INLINE V softmax_shift(V largest) {
  return largest == minus_infinity<Scalar<V>> ? V{} : largest;
}

}  // namespace headwise::cpu::HEADWISE_ISA
