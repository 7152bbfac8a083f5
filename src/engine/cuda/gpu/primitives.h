// All the PTX that the kernels use. emulation/primitives.h has the same names, and defines each in plain C++.
#pragma once

#include <cuda_runtime.h>

#include "engine/core/element.h"
#include "engine/cuda/geometry.h"

#define HEADWISE_DEVICE __device__ __forceinline__
#define HEADWISE_UNROLL _Pragma("unroll")
#define HEADWISE_NO_UNROLL _Pragma("unroll 1")

namespace headwise::cuda::ptx {

using Word = std::uint32_t;
inline constexpr Word all_lanes = 0xffff'ffff;

HEADWISE_DEVICE int thread() {
  __builtin_assume(threadIdx.x < block_threads);
  return static_cast<int>(threadIdx.x);
}

HEADWISE_DEVICE Index block() { return blockIdx.x; }

HEADWISE_DEVICE std::byte* shared_memory() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<std::byte*>(shared_words);
}

HEADWISE_DEVICE Word shared_address(const std::byte* pointer) {
  return static_cast<Word>(__cvta_generic_to_shared(pointer));
}

HEADWISE_DEVICE void sync_block() { __syncthreads(); }
HEADWISE_DEVICE Word ballot(bool vote) { return __ballot_sync(all_lanes, vote); }
HEADWISE_DEVICE Word shuffle(Word value, int lane) { return __shfl_sync(all_lanes, value, lane); }
HEADWISE_DEVICE void add_atomically(float* total, float term) { atomicAdd(total, term); }

HEADWISE_DEVICE int count_ones(std::uint64_t bits) { return __popcll(bits); }
HEADWISE_DEVICE int lowest_one(std::uint64_t bits) { return __ffsll(static_cast<long long>(bits)) - 1; }
HEADWISE_DEVICE int highest_one(std::uint64_t bits) { return 63 - __clzll(static_cast<long long>(bits)); }
HEADWISE_DEVICE Word to_bits(float value) { return __float_as_uint(value); }
HEADWISE_DEVICE float from_bits(Word bits) { return __uint_as_float(bits); }

HEADWISE_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

HEADWISE_DEVICE float widen(Float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

HEADWISE_DEVICE Word to_finite_tf32(float value) {
  Word result;
  asm("cvt.rna.satfinite.tf32.f32 %0, %1;" : "=r"(result) : "f"(value));
  return result;
}

HEADWISE_DEVICE Word to_tf32(float value) {
  Word result;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(value));
  return result;
}

// cvt puts its first source in the upper half.
HEADWISE_DEVICE Word pack(Tag<Float16>, float low, float high) {
  Word result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

HEADWISE_DEVICE Word pack(Tag<BFloat16>, float low, float high) {
  Word result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

HEADWISE_DEVICE void copy_async(std::byte* shared, const std::byte* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
}

HEADWISE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

HEADWISE_DEVICE void load_matrices(Word (&words)[4], const std::byte* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

HEADWISE_DEVICE void load_matrices_transposed(Word (&words)[4], const std::byte* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

#define HEADWISE_MMA(Type, variant)                                                                             \
  HEADWISE_DEVICE void multiply_add(Tag<Type>, float (&c)[4], const Word(&a)[4], Word b0, Word b1) {            \
    asm volatile("mma.sync.aligned." variant " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                               \
  }
HEADWISE_MMA(Float16, "m16n8k16.row.col.f32.f16.f16.f32")
HEADWISE_MMA(BFloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
HEADWISE_MMA(float, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef HEADWISE_MMA

/// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status);

/// Two blocks may take all the registers. Left to itself, the compiler spills to make room for a third.
template <class Kernel, class Plan>
__global__ void __launch_bounds__(block_threads, 2) kernel(const __grid_constant__ Plan plan) {
  Kernel::run(plan);
}

template <class Kernel, class Plan>
void launch(unsigned blocks, int shared_bytes, const Plan& plan, void* stream) {
  static_assert(sizeof(Plan) <= 4096, "the limit on a kernel's parameters");
  if (shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel<Kernel, Plan>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  kernel<Kernel><<<blocks, block_threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(plan);
  check(cudaGetLastError());
}

}  // namespace headwise::cuda::ptx
