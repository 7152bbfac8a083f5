// Intel's matrix extensions: eight registers of 16 rows by one vector, and a product of two that adds to a third.
//
// "wide" emulates them so that any machine can test their kernels, and a sanitized build so that their loads are
// checked.
#pragma once

#include "engine/cpu/kernels/gemm/multiply.h"

namespace headwise::cpu::HEADWISE_ISA {

inline constexpr bool has_amx = product_kind<Instruction::tdpbf16ps>.tile_rows > 0;

#if defined(HEADWISE_ISA_avx512) && !defined(HEADWISE_SANITIZED)
/// Strides count elements.
struct AmxRegisters {
  template <int Register>
  HEADWISE_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Register));
  }
  template <int Register>
  HEADWISE_INLINE void load(const float* source, Index stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(stride), "i"(Register) : "memory");
  }
  template <int Register>
  HEADWISE_INLINE void store(float* destination, Index stride) {  // NOLINT(readability-non-const-parameter)
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(destination), "r"(stride), "i"(Register) : "memory");
  }
  template <int Sums, int A, int B>
  HEADWISE_INLINE void accumulate() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  }
};

/// Sets the registers' shapes while it lasts, and then puts the thread's own back: ggml sets its once for each thread.
/// It must not span a look for Ctrl-C, which runs the host's code.
class AmxScope {
 public:
  HEADWISE_INLINE explicit AmxScope(const ProductKind* kind) : is_active_(kind != nullptr && kind->is_amx()) {
    if (!is_active_) return;
    static constexpr Shapes whole{
        .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0\n\tldtilecfg %1" : "=m"(before_) : "m"(whole));
  }
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;
  HEADWISE_INLINE ~AmxScope() {
    if (is_active_) asm volatile("ldtilecfg %0" : : "m"(before_));
  }

 private:
  /// Palette 0 releases the registers.
  struct alignas(64) Shapes {
    std::uint8_t palette = 0, reserved[15] = {};
    std::uint16_t row_bytes[16] = {};
    std::uint8_t rows[16] = {};
  };

  Shapes before_;
  bool is_active_;
};
#else
struct AmxRegisters {
  template <int Register>
  HEADWISE_INLINE void clear() {
    for (Vec<float>& row : rows[Register]) row = Vec<float>{};
  }
  template <int Register>
  HEADWISE_INLINE void load(const float* source, Index stride) {
    for (Index row = 0; row < lanes<float>; ++row) rows[Register][row] = HEADWISE_ISA::load(source + row * stride);
  }
  template <int Register>
  HEADWISE_INLINE void store(float* destination, Index stride) {
    for (Index row = 0; row < lanes<float>; ++row) HEADWISE_ISA::store(destination + row * stride, rows[Register][row]);
  }
  template <int Sums, int A, int B>
  [[gnu::noinline]] void accumulate() {
    for (Index row = 0; row < lanes<float>; ++row) {
      Vec<float> sum{};
      for (Index pair = 0; pair < lanes<float>; ++pair) {
        const auto left = Vec<std::uint32_t>{} + bits_as<Vec<std::uint32_t>>(rows[A][row])[pair];
        sum = add_bfloat16_products(sum, bits_as<Vec<float>>(left), rows[B][pair]);
      }
      rows[Sums][row] += sum;
    }
  }

  Vec<float> rows[8][lanes<float>];
};

struct [[maybe_unused]] AmxScope {
  HEADWISE_INLINE explicit AmxScope(const ProductKind* /*kind*/) {}
};
#endif

}  // namespace headwise::cpu::HEADWISE_ISA
