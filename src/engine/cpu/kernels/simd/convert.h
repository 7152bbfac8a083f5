// One vector of the kernels' type T, to and from memory of element type S.
#pragma once

#include <cfloat>

#include "engine/cpu/kernels/simd/simd.h"

namespace headwise::cpu::HEADWISE_ISA {

using Floats = Vec<float>;
using Words = Vec<float, std::uint32_t>;
using Integers = Vec<float, std::int32_t>;
using Halves = Vec<float, std::uint16_t>;

/// Adding this to a float below 2²² rounds it to an integer, whose two's complement then lies in the lowest bits.
inline constexpr float integer_rounder = 0x1.8p23F;

HEADWISE_INLINE Floats as_floats(Words x) { return __builtin_convertvector(bits_as<Integers>(x), Floats); }

/// A number within ±½ for each place from `first` on. Multiples of the golden ratio are spread evenly at any stride.
HEADWISE_INLINE Floats dither(Index first) {
  return as_floats((lane_numbers<std::uint32_t>() + static_cast<std::uint32_t>(first)) * 0x9e37'79b9U) * 0x1p-32F;
}
using Bytes = Vec<float, std::uint8_t>;

#if defined(HEADWISE_ISA_avx512)
// The zero-masking forms compile to the plain instructions; GCC 12 warns about the plain forms' own source.
HEADWISE_INLINE Words widen(Halves x) {
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(x)));
}
HEADWISE_INLINE Words widen_bytes(const std::byte* source) {
  return bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(source)));
}
HEADWISE_INLINE Integers widen_signed_bytes(const std::byte* source) {
  return bits_as<Integers>(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(source)));
}
HEADWISE_INLINE Bytes lowest_bytes(Words x) {
  return bits_as<Bytes>(_mm512_maskz_cvtepi32_epi8(0xffff, bits_as<__m512i>(x)));
}
HEADWISE_INLINE Vec<float> from_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(x)); }
HEADWISE_INLINE Halves to_float16(Vec<float> x) {
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(HEADWISE_ISA_avx2)
HEADWISE_INLINE Words widen(Halves x) { return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x))); }
HEADWISE_INLINE Words widen_bytes(const std::byte* source) {
  return bits_as<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}
HEADWISE_INLINE Integers widen_signed_bytes(const std::byte* source) {
  return bits_as<Integers>(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
HEADWISE_INLINE Bytes lowest_bytes(Words x) {
  const auto bytes = bits_as<__m256i>(x & 0xffU);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  return bits_as<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
HEADWISE_INLINE Vec<float> from_float16(Halves x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
HEADWISE_INLINE Halves to_float16(Vec<float> x) {
  return bits_as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
HEADWISE_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
HEADWISE_INLINE Words widen_bytes(const std::byte* source) {
  return __builtin_convertvector(read<Bytes>(source), Words);
}
HEADWISE_INLINE Integers widen_signed_bytes(const std::byte* source) {
  return __builtin_convertvector(read<Vec<float, std::int8_t>>(source), Integers);
}
HEADWISE_INLINE Bytes lowest_bytes(Words x) { return __builtin_convertvector(x, Bytes); }
#if defined(HEADWISE_ISA_neon)
HEADWISE_INLINE Vec<float> from_float16(Halves x) { return vcvt_f32_f16(bits_as<float16x4_t>(x)); }
HEADWISE_INLINE Halves to_float16(Vec<float> x) { return bits_as<Halves>(vcvt_f16_f32(x)); }
#else
// Neither makes a denormal float on the way, since those are flushed.
HEADWISE_INLINE Vec<float> from_float16(Halves x) {
  const Words bits = widen(x);
  const Words magnitude = bits & 0x7fffU;
  const Words normal = (magnitude << 13U) + (112U << 23U);
  const auto denormal = bits_as<Words>(bits_as<Vec<float>>(normal + (1U << 23U)) - 0x1p-14F);
  const Words result = magnitude < 0x400U ? denormal : (magnitude >= 0x7c00U ? normal | 0x7f80'0000U : normal);
  return bits_as<Vec<float>>(result | ((bits & 0x8000U) << 16U));
}

HEADWISE_INLINE Halves to_float16(Vec<float> x) {
  const auto bits = bits_as<Words>(x);
  const Words magnitude = bits & 0x7fff'ffffU;
  const Words normal = (magnitude - (112U << 23U) + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  // Floats just above 0.5 are 2^-24 apart, as float16's denormals are, so the addition does the rounding.
  const Words denormal = bits_as<Words>(bits_as<Vec<float>>(magnitude) + 0.5F) - (126U << 23U);
  Words result = magnitude < (113U << 23U) ? denormal : normal;
  result = magnitude >= (143U << 23U) ? Words{} + 0x7c00U : result;
  result = magnitude > 0x7f80'0000U ? Words{} + 0x7e00U : result;
  return __builtin_convertvector(result | ((bits >> 16U) & 0x8000U), Halves);
}
#endif
#endif

/// Rounds to nearest, with ties to even.
HEADWISE_INLINE Halves to_bfloat16(Vec<float> x) {
  const auto bits = bits_as<Words>(x);
  const Words nearest = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  const Words result = x == x ? nearest : Words{} + 0x7fc0U;  // NOLINT(misc-redundant-expression): false for NaN
  return __builtin_convertvector(result, Halves);
}

/// The bits of a float without its sign. They order as integers do, with NaN above infinity.
inline constexpr std::int32_t magnitude_bits = 0x7fff'ffff;

/// The larger of the absolute values, or NaN if either is.
HEADWISE_INLINE Floats larger_magnitude(Floats a, Floats b) {
  const Integers first = bits_as<Integers>(a) & magnitude_bits;
  const Integers second = bits_as<Integers>(b) & magnitude_bits;
  return bits_as<Floats>(first > second ? first : second);
}

/// Whether elements of S convert to T a vector at a time.
template <class T, class S>
inline constexpr bool is_vectorised = std::is_same_v<T, S> || (std::is_same_v<T, float> && sizeof(S) < sizeof(T));

/// A vector of T from as many adjacent elements of S.
template <class T, class S>
HEADWISE_INLINE Vec<T> load_as(const std::byte* source) {
  constexpr bool single = std::is_same_v<T, float>;
  if constexpr (std::is_same_v<T, S>) {
    return read<Vec<T>>(source);
  } else if constexpr (single && std::is_same_v<S, BFloat16>) {
    return bits_as<Vec<float>>(widen(read<Halves>(source)) << 16U);
  } else if constexpr (single && std::is_same_v<S, Float16>) {
    return from_float16(read<Halves>(source));
  } else if constexpr (single && std::is_same_v<S, std::uint8_t>) {
    return __builtin_convertvector(bits_as<Integers>(widen_bytes(source)), Vec<float>);
  } else {
    Vec<T> result{};
    for (Index lane = 0; lane < lanes<T>; ++lane, source += sizeof(S)) {
      if constexpr (std::is_class_v<S>) {
        result[lane] = read_number(source, dtype_of<S>());
      } else {
        const auto value = static_cast<double>(read<S>(source));
        // A finite bias never hides a key, so it must not round to −∞.
        const bool overflows = single && __builtin_fabs(value) > FLT_MAX && __builtin_isinf(value) == 0;
        result[lane] = static_cast<T>(overflows ? __builtin_copysign(FLT_MAX, value) : value);
      }
    }
    return result;
  }
}

template <class T, class S>
HEADWISE_INLINE void store_as(std::byte* destination, Vec<T> value) {
  if constexpr (std::is_same_v<T, S>) {
    write(destination, value);
  } else if constexpr (std::is_same_v<T, float> && std::is_same_v<S, BFloat16>) {
    write(destination, to_bfloat16(value));
  } else if constexpr (std::is_same_v<T, float> && std::is_same_v<S, Float16>) {
    write(destination, to_float16(value));
  } else {
    for (Index lane = 0; lane < lanes<T>; ++lane, destination += sizeof(S)) {
      if constexpr (std::is_class_v<S>) {
        write_number(destination, dtype_of<S>(), value[lane]);
      } else {
        write(destination, static_cast<S>(value[lane]));
      }
    }
  }
}

/// The slow forms of gather_as and scatter_as, an element at a time. They stay out of the loops that call them.
template <class T, class S>
[[gnu::noinline]] Vec<T> gather_singly(const std::byte* source, Index stride, Index count) {
  S elements[lanes<T>] = {};
  for (Index lane = 0; lane < count; ++lane) elements[lane] = read<S>(source + lane * stride);
  return load_as<T, S>(reinterpret_cast<const std::byte*>(elements));
}

template <class T, class S>
[[gnu::noinline]] void scatter_singly(std::byte* destination, Index stride, Index count, Vec<T> value) {
  S elements[lanes<T>];
  store_as<T, S>(reinterpret_cast<std::byte*>(elements), value);
  for (Index lane = 0; lane < count; ++lane) write(destination + lane * stride, elements[lane]);
}

/// From 1 to a vector's count of elements `stride` bytes apart, then zeros. The end of a row takes one masked load
/// where there is one, which touches nothing past it.
template <class T, class S>
HEADWISE_INLINE Vec<T> gather_as(const std::byte* source, Index stride, Index count) {
#if defined(HEADWISE_ISA_avx512)
  if constexpr (is_vectorised<T, S>) {
    if (stride == sizeof(S)) {
      const std::uint64_t bytes = ~0ULL >> (64 - count * stride);
      if constexpr (std::is_same_v<T, S>) {
        return bits_as<Vec<T>>(_mm512_maskz_loadu_epi8(bytes, source));
      } else {
        const __m256i bits = _mm256_maskz_loadu_epi8(static_cast<std::uint32_t>(bytes), source);
        return load_as<T, S>(reinterpret_cast<const std::byte*>(&bits));
      }
    }
  }
#elif defined(HEADWISE_ISA_avx2)
  if constexpr (is_vectorised<T, S>) {
    if (stride == sizeof(S) && count * stride % 4 == 0) {
      const auto wanted = lane_numbers<std::int32_t>() < static_cast<std::int32_t>(count * stride / 4);
      const __m256i bits = _mm256_maskload_epi32(reinterpret_cast<const int*>(source), bits_as<__m256i>(wanted));
      return load_as<T, S>(reinterpret_cast<const std::byte*>(&bits));
    }
  }
#endif
  return gather_singly<T, S>(source, stride, count);
}

/// The reverse of gather_as.
template <class T, class S>
HEADWISE_INLINE void scatter_as(std::byte* destination, Index stride, Index count, Vec<T> value) {
#if defined(HEADWISE_ISA_avx512)
  if constexpr (is_vectorised<T, S>) {
    if (stride == sizeof(S)) {
      __m512i bits{};
      store_as<T, S>(reinterpret_cast<std::byte*>(&bits), value);
      _mm512_mask_storeu_epi8(destination, ~0ULL >> (64 - count * stride), bits);
      return;
    }
  }
#endif
  scatter_singly<T, S>(destination, stride, count, value);
}

}  // namespace headwise::cpu::HEADWISE_ISA
