// The table of matrix products: which instruction multiplies, on what packing, in which register tile.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "engine/core/problem.h"

namespace headwise {
struct Gradients;
}

namespace headwise::cpu {

/// What a 32-bit lane of an operand holds: one number, or a pair that are neighbours in the sum.
enum class Packing : std::uint8_t { none, int16, float16, bfloat16 };

/// `dot_bytes` is vpdpbusd or sdot, which only quantized blocks take.
enum class Instruction : std::uint8_t {
  multiply_add,
  vpmaddwd,
  vpdpwssd,
  vdpbf16ps,
  tdpbf16ps,
  fmlal,
  bfmmla,
  dot_bytes
};

struct ProductKind {
  const char* isa;
  /// As HEADWISE_PRODUCT and `headwise check` spell it.
  const char* name;
  Instruction instruction;
  Packing packing;
  /// The register tile is tile_rows × tile_vectors sums. One instruction set's products share their tile_vectors.
  int tile_rows, tile_vectors;

  [[nodiscard]] HEADWISE_INLINE constexpr bool is_amx() const { return instruction == Instruction::tdpbf16ps; }
  /// How many terms of a sum one instruction takes. Operands are padded with zeros to whole steps.
  [[nodiscard]] HEADWISE_INLINE constexpr Index step() const { return is_amx() ? 32 : 2; }
  /// The pairs in a sum of so many terms.
  [[nodiscard]] HEADWISE_INLINE constexpr Index depth_of(Index terms) const {
    return ((terms + step() - 1) & -step()) / 2;
  }
};

/// Each instruction set's rows go from slowest to fastest. "wide" emulates its instructions, for tests. Without VNNI,
/// AVX-512 gains nothing from integers: their multiply and their add share its two ports.
inline constexpr ProductKind product_table[] = {
    {"portable", "float32", Instruction::multiply_add, Packing::none, 4, 2},
    {"neon", "float32", Instruction::multiply_add, Packing::none, 6, 4},
    {"neon", "float16", Instruction::fmlal, Packing::float16, 6, 4},
    {"neon", "bfloat16", Instruction::bfmmla, Packing::bfloat16, 6, 4},
    {"avx2", "float32", Instruction::multiply_add, Packing::none, 4, 3},
    {"avx2", "int16", Instruction::vpmaddwd, Packing::int16, 3, 3},
    {"avx2", "vnni", Instruction::vpdpwssd, Packing::int16, 4, 3},
    {"avx512", "float32", Instruction::multiply_add, Packing::none, 8, 3},
    {"avx512", "vnni", Instruction::vpdpwssd, Packing::int16, 8, 3},
    {"avx512", "bfloat16", Instruction::vdpbf16ps, Packing::bfloat16, 8, 3},
    {"avx512", "amx", Instruction::tdpbf16ps, Packing::bfloat16, 16, 3},
    {"wide", "float32", Instruction::multiply_add, Packing::none, 8, 3},
    {"wide", "vnni", Instruction::vpdpwssd, Packing::int16, 8, 3},
    {"wide", "bfloat16", Instruction::vdpbf16ps, Packing::bfloat16, 8, 3},
    {"wide", "amx", Instruction::tdpbf16ps, Packing::bfloat16, 16, 3},
};

/// An instruction set's row for an instruction. Its tile_rows is 0 if there is none.
consteval ProductKind product_of(std::string_view isa, Instruction instruction) {
  for (const ProductKind& kind : product_table) {
    if (kind.isa == isa && kind.instruction == instruction) return kind;
  }
  return {};
}

consteval bool has_packing(std::string_view isa, Packing packing) {
  bool found = false;
  for (const ProductKind& kind : product_table) found |= kind.isa == isa && kind.packing == packing;
  return found;
}

/// The active instruction set's products that this processor runs, slowest first.
[[nodiscard]] std::vector<const ProductKind*> available_products();

/// The product for inputs of this type: the fastest, or the one that HEADWISE_PRODUCT names.
[[nodiscard]] const ProductKind& product_for(DType dtype);

/// The instruction on pairs that suits quantized blocks with so many rows in a unit. It is mostly that of float16.
[[nodiscard]] Instruction pairs_for_blocks(Index rows);

/// How the kernels for a few rows multiply the integers of quantized blocks. A tile for which its method is
/// not accurate enough takes float32.
struct BlockMethods {
  Instruction scores = Instruction::multiply_add, values = Instruction::multiply_add;
};

/// Whether both passes take the kernels for a few rows. They must agree, since the backward pass must meet the very
/// maximum that it recomputes, and those kernels sum a score in another order.
[[nodiscard]] bool has_few_rows(const Problem& problem);

/// Those with the accuracy of float32: for the backward pass, and for rows that are computed a second time.
[[nodiscard]] BlockMethods exact_block_methods(const Problem& problem);
[[nodiscard]] BlockMethods forward_block_methods(const Problem& problem, const ForwardResults& results);

/// The products of one pass. Null stands for multiply-adds in the kernels' own type.
struct Products {
  /// For q·kᵀ, and for the others: P·V in the forward pass, and four in the backward pass.
  const ProductKind* scores = nullptr;
  const ProductKind* others = nullptr;

  /// How many terms of a sum share a 32-bit lane in the other products.
  [[nodiscard]] HEADWISE_INLINE Index terms_in_lane() const { return others == nullptr ? 1 : 2; }
};

[[nodiscard]] Products forward_products(const Problem& problem, const ForwardResults& results);
[[nodiscard]] Products backward_products(const Problem& problem, const BackwardInputs& inputs,
                                         const Gradients& gradients);

}  // namespace headwise::cpu
