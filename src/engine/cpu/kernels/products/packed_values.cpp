#include "engine/cpu/kernels/products/packed_values.h"

namespace headwise::cpu::HEADWISE_ISA {

PackedValues::PackedValues(const PolicyContext<float>& context, const ProductKind& kind, float max_score)
    : kind_(kind),
      block_(context.block),
      size_(context.problem.value_size),
      tile_squares_(context.worker.take<float>(width)),
      max_score_(max_score),
      values_(kind, forward_tile_keys, size_, context.worker),
      magnitudes_(context.worker.take<float>(forward_tile_keys + lanes<float>)),
      squares_(context.worker.take<float>(context.max_rows)) {}

void PackedValues::load_values(const Source& v, Range tile, Tile<float> scratch) {
  first_key_ = tile.begin - lead_of(tile.begin);
  // A vector's count of values at a time, which stay in the level-1 cache.
  for_each_tile(tile, lanes<float>, [&](Range keys) {
    Transfer<float>::load_rows(v.from(keys.begin - tile.begin), keys.size(), size_, scratch);
    const Floats largest = row_magnitudes(scratch, keys.size(), size_);
    const Floats squares = multiply_add(4.0F * largest, largest, row_squares(scratch, keys.size(), size_));
    const Floats magnitudes = larger_magnitude(square_root(squares), splat(min_norm));
    store(magnitudes_ + (keys.begin - first_key_), magnitudes);
    // A value that is not finite tells through its magnitude alone. It must not reach the other key of its pair.
    for (Index key = sum_of_lanes(magnitudes * 0.0F)[0] == 0 ? keys.size() : 0; key < keys.size(); ++key) {
      if (!__builtin_isfinite(magnitudes[key])) __builtin_memset(scratch.row(key), 0, size_ * sizeof(float));
    }
    pack(scratch, keys.size(), values_.room_from(keys.begin - first_key_), keys.begin % 2, magnitudes);
    return true;
  });
  values_.finish({tile.begin - first_key_, tile.end - first_key_});
}

void PackedValues::add_values(const Panel<float>& panel, const Visible& visible, Product<float>& product,
                              Prefetcher& prefetcher) {
  const Index lead = lead_of(visible.keys.begin);
  Index stairs[tile_vectors] = {};
  for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
    stairs[lane / lanes<float>] = kind_.depth_of(lead + visible.counts[lane / lanes<float>]);
    float* total = squares_ + panel.first + lane;
    const Floats squares = load(tile_squares_ + lane);
    const Floats rescale = load(product.row + lane);
    store(total, product.update == Update::overwrite ? squares : multiply_add(load(total) * rescale, rescale, squares));
  }
  product.b = product.b.from(-lead);
  product.depth = stairs[panel.width / lanes<float> - 1];
  product.stairs = stairs[0] < product.depth ? stairs : nullptr;
  values_.multiply(visible.keys.begin - lead - first_key_, product, prefetcher);
}

std::uint64_t PackedValues::flag_inaccurate_rows(const Panel<float>& panel, Tile<float> outputs, const float* row_max,
                                                 const float* row_sum) const {
  // How many times its output's norm a row's terms may have. On normal values they have 1.1 to 1.3 times.
  constexpr float max_cancellation = 2.6F;
  std::uint64_t flags = 0;
  for (Index lane = 0; lane < panel.width; lane += lanes<float>) {
    Floats sums[4] = {};
    in_steps<4>(size_, [&]<int Count>(Constant<Count>, Index column) HEADWISE_LAMBDA {
      HEADWISE_UNROLL for (int i = 0; i < Count; ++i) {
        const Floats output = load(outputs.row(column + i) + lane);
        sums[i] = multiply_add(output, output, sums[i]);
      }
    });
    const Floats allowed = ((sums[0] + sums[1]) + (sums[2] + sums[3])) * (max_cancellation * max_cancellation);
    // Infinite terms fail this too: their difference from anything is infinite or NaN.
    const auto is_accurate = (load(row_sum + lane) == 0.0F) | ((load(squares_ + panel.first + lane) - allowed <= 0.0F) &
                                                               (absolute(load(row_max + lane)) < max_score_));
    for (Index i = 0; i < smaller(lanes<float>, panel.count - lane); ++i)
      flags |= std::uint64_t{is_accurate[i] == 0} << static_cast<unsigned>(lane + i);
  }
  return flags;
}

}  // namespace headwise::cpu::HEADWISE_ISA
