// The SIMD layer: compiler vectors, and the few operations that need an intrinsic.
//
// Everything under kernels/ is compiled once for each instruction set, in the namespace HEADWISE_ISA. It may use
// no inline function from outside unless that is HEADWISE_INLINE; a test checks the objects for strays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "engine/core/element.h"
#include "engine/core/inline.h"
#include "engine/core/integer.h"
#include "engine/cpu/products.h"

#if defined(HEADWISE_ISA_avx512) || defined(HEADWISE_ISA_avx2)
#include <immintrin.h>
#elif defined(HEADWISE_ISA_neon)
#include <arm_neon.h>
#endif

// Unrolled, these two take minutes to compile: a sanitizer checks each access, and "wide" splits each vector.
#if defined(HEADWISE_SANITIZED) || defined(HEADWISE_ISA_wide)
#define HEADWISE_UNROLL
#else
#define HEADWISE_UNROLL _Pragma("GCC unroll 32")
#endif
#define HEADWISE_QUOTE(name) #name
#define HEADWISE_NAME_OF(name) HEADWISE_QUOTE(name)

namespace headwise::cpu::HEADWISE_ISA {

// "wide" is AVX-512's geometry without its instructions, so that any machine can test it.
#if defined(HEADWISE_ISA_avx512) || defined(HEADWISE_ISA_wide)
inline constexpr int vector_bytes = 64;
#elif defined(HEADWISE_ISA_avx2)
inline constexpr int vector_bytes = 32;
#else
inline constexpr int vector_bytes = 16;
#endif

inline constexpr const char* isa_name = HEADWISE_NAME_OF(HEADWISE_ISA);

/// This instruction set's row in the table of products.
template <Instruction Multiply>
inline constexpr ProductKind product_kind = product_of(isa_name, Multiply);  // NOLINT(modernize-avoid-c-style-cast)

inline constexpr int tile_rows = product_kind<Instruction::multiply_add>.tile_rows;
inline constexpr int tile_vectors = product_kind<Instruction::multiply_add>.tile_vectors;

/// Whether part of a vector loads as fast as a whole one. "wide" takes the same branches, slowly.
inline constexpr bool has_masks = vector_bytes == 64;

template <class T>
inline constexpr Index lanes = vector_bytes / sizeof(T);

/// A panel is this many rows side by side. The last of a block may have fewer vectors.
template <class T>
inline constexpr Index panel_width = tile_vectors * lanes<T>;

template <class S, Index Count>
struct VectorOf {
  typedef S type __attribute__((vector_size(Count * sizeof(S))));  // NOLINT(modernize-use-using): GCC needs it
};

/// Elements of type S, as many as a vector of T has.
template <class T, class S = T>
using Vec = VectorOf<S, lanes<T>>::type;

template <class V>
using Scalar = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <int Value>
using Constant = std::integral_constant<int, Value>;

template <class T>
inline constexpr T minus_infinity = static_cast<T>(-__builtin_inf());

/// `value` in every lane. Subtracting 0 keeps the sign of −0, which adding it would not.
template <class T>
HEADWISE_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
HEADWISE_INLINE Vec<T> load(const T* source) {
  return read<Vec<T>>(reinterpret_cast<const std::byte*>(source));
}

template <class T>
HEADWISE_INLINE void store(T* destination, Vec<T> value) {
  // Not memcpy, which may alias anything and so forces every member variable to be loaded again.
  typedef T Unaligned __attribute__((vector_size(vector_bytes), aligned(sizeof(T))));  // NOLINT(modernize-use-using)
  *reinterpret_cast<Unaligned*>(destination) = value;
}

/// Asks for a line in the level-2 cache. Any address will do, since it never faults.
HEADWISE_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

template <class To, class From>
HEADWISE_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

/// 0, 1, 2, …
template <class T>
HEADWISE_INLINE Vec<T> lane_numbers() {
  Vec<T> numbers{};
  HEADWISE_UNROLL for (Index lane = 0; lane < lanes<T>; ++lane) numbers[lane] = static_cast<T>(lane);
  return numbers;
}

// multiply_add(a, b, c) is a·b + c. maximum(a, b) is NaN if b is.
#if defined(HEADWISE_ISA_avx512)
HEADWISE_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) { return _mm512_fmadd_ps(a, b, c); }
HEADWISE_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}
HEADWISE_INLINE Vec<float> maximum(Vec<float> a, Vec<float> b) { return _mm512_maskz_max_ps(0xffff, a, b); }
HEADWISE_INLINE Vec<double> maximum(Vec<double> a, Vec<double> b) { return _mm512_maskz_max_pd(0xff, a, b); }
#elif defined(HEADWISE_ISA_avx2)
HEADWISE_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) { return _mm256_fmadd_ps(a, b, c); }
HEADWISE_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}
HEADWISE_INLINE Vec<float> maximum(Vec<float> a, Vec<float> b) { return _mm256_max_ps(a, b); }
HEADWISE_INLINE Vec<double> maximum(Vec<double> a, Vec<double> b) { return _mm256_max_pd(a, b); }
#elif defined(HEADWISE_ISA_neon)
HEADWISE_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) { return vfmaq_f32(c, a, b); }
HEADWISE_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) { return vfmaq_f64(c, a, b); }
HEADWISE_INLINE Vec<float> maximum(Vec<float> a, Vec<float> b) { return vmaxq_f32(a, b); }
HEADWISE_INLINE Vec<double> maximum(Vec<double> a, Vec<double> b) { return vmaxq_f64(a, b); }
#else
template <class V>
HEADWISE_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}
template <class V>
HEADWISE_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}
#endif

template <class V>
HEADWISE_INLINE V absolute(V x) {
  return maximum(-x, x);
}

HEADWISE_INLINE Vec<float> square_root(Vec<float> x) {
#if defined(HEADWISE_ISA_avx512)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(HEADWISE_ISA_avx2)
  return _mm256_sqrt_ps(x);
#elif defined(HEADWISE_ISA_neon)
  return vsqrtq_f32(x);
#else
  HEADWISE_UNROLL for (Index lane = 0; lane < lanes<float>; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

/// Lane i of the result is lane Pick::source(i) of a followed by b.
template <class Pick, class V>
HEADWISE_INLINE V shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) HEADWISE_LAMBDA {
    return __builtin_shufflevector(a, b, Pick::source(Lane)...);
  }(std::make_integer_sequence<int, lanes<Scalar<V>>>{});
}

/// Within each group of `Group` lanes, alternates runs of `Run` lanes from the lower or upper halves of a and b.
template <int Lanes, int Group, int Run, bool Upper>
struct Interleave {
  static consteval int source(int lane) {
    const int run = lane % Group / Run;
    return (run % 2 * Lanes) + (lane / Group * Group) + (Upper ? Group / 2 : 0) + (run / 2 * Run) + (lane % Run);
  }
};

/// Replaces a with the lower interleaving of the two, and b with the upper one.
template <int Group, int Run, class V>
HEADWISE_INLINE void interleave(V& a, V& b) {
  constexpr int count = lanes<Scalar<V>>;
  const V lower = shuffle<Interleave<count, Group, Run, false>>(a, b);
  b = shuffle<Interleave<count, Group, Run, true>>(a, b);
  a = lower;
}

/// Transposes each 4 × 4 square of lanes that lies across four vectors.
template <class V>
HEADWISE_INLINE void transpose_quads(V* quad) {
  interleave<4, 1>(quad[0], quad[2]);
  interleave<4, 1>(quad[1], quad[3]);
  interleave<4, 1>(quad[0], quad[1]);
  interleave<4, 1>(quad[2], quad[3]);
}

/// Transposes a square of vectors. Work within 128 bits comes first, since that is what x86 shuffles cheaply.
template <class T, int Run = 1>
HEADWISE_INLINE void transpose(Vec<T>* rows) {
  if constexpr (Run == 1 && sizeof(T) == 4) {
    HEADWISE_UNROLL for (Index first = 0; first < lanes<T>; first += 4) transpose_quads(rows + first);
    transpose<T, 4>(rows);
  } else if constexpr (Run < lanes<T>) {
    HEADWISE_UNROLL for (Index row = 0; row < lanes<T>; ++row) {
      if ((row & Run) == 0) interleave<2 * Run, Run>(rows[row], rows[row + Run]);
    }
    transpose<T, 2 * Run>(rows);
  }
}

struct Plus {
  template <class V>
  HEADWISE_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

/// Joins neighbouring runs of lanes, of a into the even runs and of b into the odd ones.
template <int Run, class Join = Plus, class V>
HEADWISE_INLINE V join_pairs(V a, V b) {
  interleave<Run == 1 && sizeof(Scalar<V>) == 4 ? 4 : 2 * Run, Run>(a, b);
  return Join{}(a, b);
}

/// Lane i of the result is the sum, or other join, of the lanes of vectors[i], which it overwrites.
template <class T, int Run = 1, class Join = Plus>
HEADWISE_INLINE Vec<T> sum_each(Vec<T>* vectors) {
  if constexpr (Run == lanes<T>) {
    return vectors[0];
  } else {
    HEADWISE_UNROLL for (Index pair = 0; pair < lanes<T> / Run / 2; ++pair) {
      vectors[pair] = join_pairs<Run, Join>(vectors[2 * pair], vectors[2 * pair + 1]);
    }
    return sum_each<T, 2 * Run, Join>(vectors);
  }
}

/// Joins all the lanes of `x` with `join`, and leaves the result in every lane.
template <int Run = 1, class V, class Join>
HEADWISE_INLINE V across_lanes(V x, const Join& join) {
  if constexpr (Run == lanes<Scalar<V>>) {
    return x;
  } else {
    V other = x;
    interleave<2 * Run, Run>(x, other);
    return across_lanes<2 * Run>(join(x, other), join);
  }
}

/// The sum of the lanes, in every lane.
template <class V>
HEADWISE_INLINE V sum_of_lanes(V x) {
  return across_lanes(x, Plus{});
}

/// The largest of the lanes, in every lane.
template <class V>
HEADWISE_INLINE V maximum_of_lanes(V x) {
  return across_lanes(x, [](V a, V b) HEADWISE_LAMBDA { return maximum(a, b); });
}

/// Calls `body(Constant<N>)` for N from 0 to Count − 1.
template <int Count, class Body>
HEADWISE_INLINE void for_each_constant(const Body& body) {
  if constexpr (Count > 0) {
    for_each_constant<Count - 1>(body);
    body(Constant<Count - 1>{});
  }
}

/// Calls `body(Constant<N>, index)` over [0, count), with N = Step for as long as that fits.
template <int Step, class Body>
HEADWISE_INLINE void in_steps(Index count, const Body& body) {
  Index index = 0;
  for (; index + Step <= count; index += Step) body(Constant<Step>{}, index);
  for (; index < count; ++index) body(Constant<1>{}, index);
}

}  // namespace headwise::cpu::HEADWISE_ISA
