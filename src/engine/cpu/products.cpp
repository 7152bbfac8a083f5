#include "engine/cpu/products.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "engine/core/fail.h"
#include "engine/core/formats.h"
#include "engine/cpu/isa.h"
#include "engine/platform/platform.h"
#include "headwise/attention.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace headwise::cpu {
namespace {

#if defined(__x86_64__)
/// The instruction set has been chosen, so the operating system is known to save the registers.
bool runs_here(const ProductKind& kind) {
  unsigned features[2][4] = {};
  for (unsigned leaf = 0; leaf < 2; ++leaf) {
    __get_cpuid_count(7, leaf, &features[leaf][0], &features[leaf][1], &features[leaf][2], &features[leaf][3]);
  }
  const bool avx512_vnni = (features[0][2] & (1U << 11U)) != 0;
  const bool avx_vnni = (features[1][0] & (1U << 4U)) != 0;
  const bool avx512_bf16 = (features[1][0] & (1U << 5U)) != 0;
  const bool amx_bf16 = (features[0][3] & (1U << 22U)) != 0;
  const std::string_view isa = kind.isa;
  if (isa == "wide") return true;
  if (kind.is_amx()) return amx_bf16 && avx512_bf16 && platform::may_use_amx();
  if (kind.instruction == Instruction::vpdpwssd) return isa == "avx2" ? avx_vnni : avx512_vnni;
  return kind.instruction != Instruction::vdpbf16ps || avx512_bf16;
}

/// Some processors issue an instruction at half the rate of multiply-adds or less, which leaves no gain.
bool is_profitable_here(const ProductKind& kind) {
  if (kind.instruction == Instruction::vdpbf16ps) return !__builtin_cpu_is("intel");
  if (kind.instruction != Instruction::vpmaddwd) return true;
  return !__builtin_cpu_is("haswell") && !__builtin_cpu_is("broadwell") && !__builtin_cpu_is("amdfam15h") &&
         !__builtin_cpu_is("amdfam17h");
}
#else
bool runs_here(const ProductKind& kind) {
  if (kind.instruction == Instruction::fmlal) return platform::arm_features().fhm;
  return kind.instruction != Instruction::bfmmla || platform::arm_features().bf16;
}

/// fmlal multiplies no more numbers in a cycle than fmla does. bfmmla multiplies four times as many on Arm's own large
/// cores and nearly twice as many on Qualcomm's, but about half as many on Apple's. Microsoft's are Arm's design.
bool is_profitable_here(const ProductKind& kind) {
  if (kind.instruction != Instruction::bfmmla) return kind.instruction != Instruction::fmlal;
  const std::uint8_t implementer = platform::arm_features().implementer;
  return implementer == 'A' || implementer == 'Q' || implementer == 'm';
}
#endif

std::string_view forced_product() {
  const char* setting = std::getenv("HEADWISE_PRODUCT");
  return setting == nullptr ? "" : setting;
}

/// Integers stand for any type. Pairs of floats hold their own type, and would round another.
bool takes(const ProductKind& kind, DType dtype) {
  if (kind.packing == Packing::float16) return dtype == DType::float16;
  return kind.packing != Packing::bfloat16 || dtype == DType::bfloat16;
}

/// The last row of the table that takes this type, runs here and gains anything, unless HEADWISE_PRODUCT names one.
const ProductKind& choose(DType dtype) {
  const std::string_view forced = forced_product();
  const std::vector<const ProductKind*> available = available_products();
  const ProductKind* chosen = available.front();
  bool found = forced.empty();
  for (const ProductKind* kind : available) {
    const bool takes_type = dtype != DType::float32 && takes(*kind, dtype);
    if (takes_type && (forced.empty() ? is_profitable_here(*kind) : forced == kind->name)) chosen = kind;
    found |= forced == kind->name;
  }
  if (!found)
    fail("HEADWISE_PRODUCT is '", forced, "'; ", active_isa().name,
         " on this processor can run: ", listed(available, &ProductKind::name));
  return *chosen;
}

/// The fastest instruction for an operand's blocks, or float32 if it has none.
Instruction block_instruction(const Problem& problem, const Operand& operand) {
  static const bool has_sdot = std::string_view(active_isa().name) == "neon" && platform::arm_features().dot_product &&
                               forced_product() != "float32";
  if (!is_quantized(operand.dtype) || problem.q.dtype == DType::float64) return Instruction::multiply_add;
  const Instruction pairs = pairs_for_blocks(problem.rows * problem.group);
  if (has_sdot || pairs == Instruction::vpdpwssd) return Instruction::dot_bytes;
  // For one or two rows, q8_0 is multiplied where it lies in less time than it takes to lay it out.
  const bool gains = operand.dtype != DType::q8_0 || problem.rows * problem.group > 2;
  return pairs == Instruction::vpmaddwd && gains ? pairs : Instruction::multiply_add;
}

bool takes_integers(const Problem& problem) {
  return block_instruction(problem, problem.k) != Instruction::multiply_add &&
         block_instruction(problem, problem.v) != Instruction::multiply_add;
}

/// The 16-bit product that a problem may use, if any. The number of keys has no say, since padding changes it.
const ProductKind* narrow_product(const Problem& problem) {
  // With shorter sums or fewer rows, packing costs more than the products gain. AMX gains the most, so it needs fewest.
  constexpr Index min_head_size = 32;
  const Index rows = problem.rows * problem.group;
  if (!problem.v || rows <= max_decode_rows) return nullptr;
  if (problem.q.dtype == DType::float64 || smaller(problem.head_size, problem.value_size) < min_head_size)
    return nullptr;
  const auto types = {problem.q.dtype, problem.k.dtype, problem.v.dtype};
  if (std::ranges::all_of(types, [](DType type) { return size_of(type) > 2; })) return nullptr;
  const bool all_bfloat16 = std::ranges::all_of(types, [](DType type) { return type == DType::bfloat16; });
  const ProductKind& kind = product_for(all_bfloat16 ? DType::bfloat16 : DType::float16);
  if (!kind.is_amx() && rows <= (takes_integers(problem) ? max_block_rows : max_split_rows)) return nullptr;
  const bool takes_all = std::ranges::all_of(types, [&](DType type) { return takes(kind, type); });
  return kind.packing != Packing::none && takes_all ? &kind : nullptr;
}

}  // namespace

std::vector<const ProductKind*> available_products() {
  std::vector<const ProductKind*> available;
  for (const ProductKind& kind : product_table) {
    if (std::string_view(kind.isa) == active_isa().name && runs_here(kind)) available.push_back(&kind);
  }
  return available;
}

const ProductKind& product_for(DType dtype) {
  static const ProductKind* const chosen[] = {&choose(DType::bfloat16), &choose(DType::float16),
                                              &choose(DType::float32)};
  if (dtype == DType::bfloat16) return *chosen[0];
  return *chosen[dtype == DType::float16 ? 1 : 2];
}

Instruction pairs_for_blocks([[maybe_unused]] Index rows) {
#if defined(__x86_64__)
  // Zen 1 and 2 multiply pairs no faster than floats, but few rows spend much of their time in widening the blocks.
  static const bool is_early_zen =
      __builtin_cpu_is("amdfam17h") && std::string_view(active_isa().name) == "avx2" && forced_product().empty();
  if (is_early_zen && rows <= max_decode_rows) return Instruction::vpmaddwd;
#endif
  return product_for(DType::float16).instruction;
}

bool has_few_rows(const Problem& problem) {
  const Index rows = problem.rows * problem.group;
  return problem.v && !problem.dropout.active &&
         (rows <= max_decode_rows || (rows <= max_block_rows && takes_integers(problem)));
}

BlockMethods exact_block_methods(const Problem& problem) {
  const Instruction scores = block_instruction(problem, problem.k);
  return {.scores = scores == Instruction::dot_bytes ? scores : Instruction::multiply_add};
}

// As in forward_products, 16-bit integers serve neither a result that is wider than q nor the log-sum-exp.
// Scores take them only if the values do too, whose scales then tell what the scores' errors do to the output.
BlockMethods forward_block_methods(const Problem& problem, const ForwardResults& results) {
  const bool may_round = results.output && results.output.dtype == problem.q.dtype;
  const Instruction values = block_instruction(problem, problem.v);
  const bool may_round_scores = may_round && !results.lse && values != Instruction::multiply_add;
  return {may_round_scores ? block_instruction(problem, problem.k) : exact_block_methods(problem).scores,
          may_round || values == Instruction::dot_bytes ? values : Instruction::multiply_add};
}

// Results that are wider than q keep the accuracy of float32. Scores from pairs of floats have it, and depend
// on the problem alone, so that the backward pass meets their very bits. Scores from integers do not have it.
Products forward_products(const Problem& problem, const ForwardResults& results) {
  // Past this, a value's integers are too coarse for float16.
  constexpr Index max_float16_values = 256;
  const ProductKind* kind = narrow_product(problem);
  if (kind == nullptr) return {};
  // Weights have too wide a range for float16.
  if (kind->packing == Packing::float16) return {kind, nullptr};
  const bool may_round = results.output && results.output.dtype == problem.q.dtype;
  if (kind->packing == Packing::bfloat16) return {kind, may_round ? kind : nullptr};
  const bool is_coarse = problem.value_size > max_float16_values;
  if (!may_round || (is_coarse && problem.q.dtype != DType::bfloat16)) return {};
  return {results.lse ? nullptr : kind, kind};
}

Products backward_products(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients) {
  const ProductKind* kind = narrow_product(problem);
  if (kind == nullptr || kind->packing == Packing::int16) return {};
  if (kind->packing == Packing::float16) return {kind, nullptr};
  bool may_round = inputs.output.dtype == DType::bfloat16 && inputs.output_gradient.dtype == DType::bfloat16;
  for (const auto& gradient : {gradients.q, gradients.k, gradients.v}) {
    may_round &= !gradient || gradient->dtype == DType::bfloat16;
  }
  return {kind, may_round ? kind : nullptr};
}

}  // namespace headwise::cpu
