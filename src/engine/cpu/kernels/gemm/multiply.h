// The instructions in the table of products.
//
// They are assembly for two reasons. A tile fills nearly every register, and GCC spills unless it is told that a sum
// stays where it is. And an intrinsic would need a compiler flag, under which any code might use its extension.
#pragma once

#include "engine/cpu/kernels/simd/simd.h"

namespace headwise::cpu::HEADWISE_ISA {

/// What the instructions on bfloat16 do, for emulations.
HEADWISE_INLINE Vec<float> add_bfloat16_products(Vec<float> sum, Vec<float> a, Vec<float> b) {
  using Bits = Vec<std::uint32_t>;
  const auto low = [](Vec<float> pair) HEADWISE_LAMBDA { return bits_as<Vec<float>>(bits_as<Bits>(pair) << 16U); };
  const auto high = [](Vec<float> pair)
                        HEADWISE_LAMBDA { return bits_as<Vec<float>>(bits_as<Bits>(pair) & 0xffff'0000U); };
  return sum + high(a) * high(b) + low(a) * low(b);
}

#if defined(HEADWISE_ISA_avx2) || defined(HEADWISE_ISA_avx512)
/// sum += a·b. For pairs, each lane gains both products; a sum of integers is kept in the bits of a float.
template <Instruction Multiply, class V>
HEADWISE_INLINE void accumulate(V& sum, V a, V b) {
  // NOLINTBEGIN(bugprone-branch-clone): the instructions differ
  if constexpr (sizeof(Scalar<V>) == 8) {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (Multiply == Instruction::multiply_add) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (Multiply == Instruction::vdpbf16ps) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (Multiply == Instruction::vpmaddwd) {
    V products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  } else if constexpr (vector_bytes == 64) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
  // NOLINTEND(bugprone-branch-clone)
}
#else
template <Instruction Multiply, class V>
HEADWISE_INLINE void accumulate(V& sum, V a, V b) {
  using Bits = Vec<std::uint32_t>;
  const auto low = [](V pair) HEADWISE_LAMBDA { return bits_as<Bits>(pair) << 16U; };
  const auto high = [](V pair) HEADWISE_LAMBDA { return bits_as<Bits>(pair) & 0xffff'0000U; };
  if constexpr (Multiply == Instruction::multiply_add) {
    sum = multiply_add(a, b, sum);
  } else if constexpr (Multiply == Instruction::vdpbf16ps) {
    sum = add_bfloat16_products(sum, a, b);
  } else {
    const auto integer = [](Bits half)
                             HEADWISE_LAMBDA { return bits_as<Bits>(bits_as<Vec<std::int32_t>>(half) >> 16); };
    sum = bits_as<V>(bits_as<Bits>(sum) + integer(high(a)) * integer(high(b)) + integer(low(a)) * integer(low(b)));
  }
}
#endif

}  // namespace headwise::cpu::HEADWISE_ISA
