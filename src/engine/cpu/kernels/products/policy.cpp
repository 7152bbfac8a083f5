#include "engine/cpu/kernels/products/policy.h"

#include <new>

#include "engine/cpu/kernels/products/bfloat16.h"
#include "engine/cpu/kernels/products/float.h"
#include "engine/cpu/kernels/products/int16.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

/// Whether this instruction set has such products. One that has bfloat16's has integers too.
template <class T>
constexpr bool has_int16 = std::is_same_v<T, float> && product_kind<Instruction::vpdpwssd>.tile_rows > 0;
template <class T>
constexpr bool has_bfloat16 = std::is_same_v<T, float> && product_kind<Instruction::vdpbf16ps>.tile_rows > 0;

template <class Policy, class T, class... Arguments>
Policy& make_policy(const PolicyContext<T>& context, const Arguments&... arguments) {
  return *::new (context.worker.template take<Policy>(1)) Policy(context, arguments...);
}

bool packs(const ProductKind* kind, Packing packing) { return kind != nullptr && kind->packing == packing; }

}  // namespace

template <class T>
ScoreProduct<T>& score_product(const PolicyContext<T>& context, const ProductKind* kind) {
  if constexpr (has_int16<T>) {
    if (packs(kind, Packing::int16)) return make_policy<Int16Scores>(context, *kind);
  }
  if constexpr (has_bfloat16<T>) {
    if (packs(kind, Packing::bfloat16)) return make_policy<BFloat16Scores>(context, *kind);
  }
  return make_policy<FloatScores<T>>(context);
}

template <class T>
ValueProduct<T>& value_product(const PolicyContext<T>& context, const ProductKind* kind) {
  if constexpr (has_int16<T>) {
    if (packs(kind, Packing::int16)) return make_policy<Int16Values>(context, *kind);
  }
  if constexpr (has_bfloat16<T>) {
    if (packs(kind, Packing::bfloat16)) return make_policy<BFloat16Values>(context, *kind);
  }
  return make_policy<FloatValues<T>>(context);
}

template <class T>
GradientProducts<T>& gradient_products(const PolicyContext<T>& context, const BackwardPlan& plan) {
  if constexpr (has_bfloat16<T>) {
    if (packs(plan.products.others, Packing::bfloat16)) return make_policy<BFloat16Gradients>(context, plan);
  }
  return make_policy<FloatGradients<T>>(context, plan);
}

template ScoreProduct<float>& score_product(const PolicyContext<float>&, const ProductKind*);
template ScoreProduct<double>& score_product(const PolicyContext<double>&, const ProductKind*);
template ValueProduct<float>& value_product(const PolicyContext<float>&, const ProductKind*);
template ValueProduct<double>& value_product(const PolicyContext<double>&, const ProductKind*);
template GradientProducts<float>& gradient_products(const PolicyContext<float>&, const BackwardPlan&);
template GradientProducts<double>& gradient_products(const PolicyContext<double>&, const BackwardPlan&);

}  // namespace headwise::cpu::HEADWISE_ISA
