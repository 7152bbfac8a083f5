// This instruction set's entry in the table that cpu/isa.cpp chooses from.
#include "engine/cpu/isa.h"
#include "engine/cpu/kernels/kernels.h"
#include "engine/cpu/kernels/tiles/transfer.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

template <class T>
constexpr Kernels kernels{lanes<T>,    panel_width<T>,     prefill<T>, decode<T>,     merge<T>,         weights<T>,
                          backward<T>, decode_backward<T>, matmul<T>,  head_stats<T>, Transfer<T>::copy};

double multiply_add_loop(Index iterations) {
  constexpr int count = larger(12, Index{tile_rows} * tile_vectors);
  volatile float opaque = 0.5F;
  const Vec<float> factor = splat<float>(opaque);
  Vec<float> sums[count];
  HEADWISE_UNROLL for (Vec<float>& sum : sums) sum = splat<float>(opaque);
  for (Index iteration = 0; iteration < iterations; ++iteration) {
    HEADWISE_UNROLL for (Vec<float>& sum : sums) sum = multiply_add(sum, factor, factor);
  }
  HEADWISE_UNROLL for (const Vec<float>& sum : sums) opaque = sum_of_lanes(sum)[0];
  return 2.0 * count * lanes<float> * static_cast<double>(iterations);
}

float read_loop(const std::byte* data, Index bytes) {
  // Several streams at once keep more lines in flight than one does.
  constexpr Index streams = 4;
  const Index part = bytes / streams;
  Vec<float> sums[streams] = {};
  for (Index offset = 0; offset < part; offset += vector_bytes) {
    HEADWISE_UNROLL for (Index i = 0; i < streams; ++i) sums[i] += read<Vec<float>>(data + i * part + offset);
  }
  return sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3])[0];
}

}  // namespace

extern const Isa isa;
const Isa isa{isa_name, kernels<float>, kernels<double>, multiply_add_loop, read_loop};

}  // namespace headwise::cpu::HEADWISE_ISA
