#pragma once

// For helpers that the kernels share with ordinary code. A copy emitted by an AVX-512 object could be the one
// that the linker keeps for everyone, so no copy may be emitted at all.
#ifdef __CUDACC__
#define HEADWISE_INLINE __host__ __device__ __forceinline__
#else
#define HEADWISE_INLINE [[gnu::always_inline]] inline
#endif
#define HEADWISE_LAMBDA __attribute__((always_inline))
