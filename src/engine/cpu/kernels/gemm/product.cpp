#include "engine/cpu/kernels/gemm/register_tile.h"

namespace headwise::cpu::HEADWISE_ISA {

template <class T>
void Product<T>::run(Prefetcher& prefetcher) const {
  run_strips<T, Instruction::multiply_add, false>(*this, prefetcher);
}

template <class T>
void Product<T>::run_transposed(Prefetcher& prefetcher) const {
  run_strips<T, Instruction::multiply_add, true>(*this, prefetcher);
}

template struct Product<float>;
template struct Product<double>;

}  // namespace headwise::cpu::HEADWISE_ISA
