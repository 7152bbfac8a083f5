#include "engine/cpu/kernels/gemv/byte_products.h"

// These loads are written for vectors of 64 bytes.
#if defined(HEADWISE_ISA_avx512) || defined(HEADWISE_ISA_wide)
#include "engine/cpu/kernels/gemv/byte_loads.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr int digit_count = 3;
constexpr int tile_key_vectors = decode_tile_keys / lanes<float>;
/// A block of a query has four words for each four channels: one for each digit, and one that is unused. Two more are
/// where the lowest digit's sum and the others' start, which makes up for the keys' integers being unsigned.
constexpr Index query_words = block_size + 2;

/// Adding 2²³ rounds a positive float to an integer, whose digits are then the lowest three bytes.
constexpr float weight_rounder = 0x1p23F;
constexpr float max_weight_integer = 0x1p23F - 8;
/// A query's digits are signed. They come with these offsets, which are then taken off byte by byte.
constexpr std::uint32_t digit_offsets = 0x40'80'80;
constexpr float query_rounder = 0x1p23F + digit_offsets;
constexpr float max_query_integer = 0x1p23F - digit_offsets - 8;

/// From this magnitude up, a scale and its reciprocal are normal. A smaller query has no effect on the weights.
constexpr float min_magnitude = 0x1p-100F;

/// The most that rounding a query may move a score, as a standard deviation, were all of a key's numbers as large as
/// its largest. Past that, a tile takes float32.
constexpr float max_score_deviation = 1e-4F;

/// The largest absolute value, or NaN if there is one.
HEADWISE_INLINE float largest_lane(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) HEADWISE_LAMBDA { return larger_magnitude(a, b); })[0];
}

/// A block's scales for a vector of keys, from [blocks × keys].
HEADWISE_INLINE Floats load_scales(const std::uint16_t* scales, Index block, Index key) {
  return load_as<float, Float16>(reinterpret_cast<const std::byte*>(scales + block * decode_tile_keys + key));
}

/// The number whose digits' sums these are. The upper two fit one integer, but all three would not.
HEADWISE_INLINE Floats join_digits(const Words (&sums)[digit_count]) {
  const auto as_floats = [](Words x) HEADWISE_LAMBDA { return __builtin_convertvector(bits_as<Integers>(x), Floats); };
  return multiply_add(as_floats((sums[2] << 8U) + sums[1]), splat(256.0F), as_floats(sums[0]));
}

/// Adds one block's products of a vector of keys to the scores of a few rows. `digits` is [rows × query_words].
template <int Rows>
HEADWISE_INLINE void add_block_scores(const std::uint32_t* digits, const Words* bytes, Floats scale, float* scores) {
  Words sums[Rows][digit_count];
  HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
    const std::uint32_t* offsets = digits + row * query_words + block_size;
    sums[row][0] = splat(offsets[0]), sums[row][1] = splat(offsets[1]), sums[row][2] = Words{};
  }
  HEADWISE_UNROLL for (int step = 0; step < block_size / bytes_in_lane; ++step) {
    HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
      HEADWISE_UNROLL for (int digit = 0; digit < digit_count; ++digit) {
        accumulate_bytes(sums[row][digit], bytes[step], digits + row * query_words + step * bytes_in_lane + digit);
      }
    }
  }
  HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
    float* score = scores + row * decode_tile_keys;
    store(score, multiply_add(join_digits(sums[row]), scale, load(score)));
  }
}

/// Adds to the scores, in the queries' scales. `digits` is [blocks × rows × query_words].
template <class Format>
[[gnu::noinline]] StreamPrefetcher add_scores(const std::uint32_t* digits, Index rows, const Stream& k,
                                              const std::uint16_t* scales, float* scores, StreamPrefetcher prefetcher) {
  const Index blocks = k.columns / block_size;
  for (Index first = 0; first < k.count; first += lanes<float>) {
    for (Index block = 0; block < blocks; ++block) {
      prefetcher.used<lanes<float> / 2 * Format::bytes>();
      Words bytes[block_size / bytes_in_lane];
      load_key_bytes<Format>(k, first, block, bytes);
      prefetcher.used<lanes<float> / 2 * Format::bytes>();
      const Floats scale = load_scales(scales, block, first);
      for_each_row_group(rows, [&]<int Rows>(Constant<Rows>, Index row) HEADWISE_LAMBDA {
        add_block_scores<Rows>(digits + (block * rows + row) * query_words, bytes, scale,
                               scores + row * decode_tile_keys + first);
      });
    }
  }
  return prefetcher;
}

/// Updates the sums of a few rows, whose weights have been divided by `row_scales`.
template <class Format, int Rows>
[[gnu::noinline]] StreamPrefetcher add_values(const float* weights, const float* row_scales, const Stream& v,
                                              const std::uint16_t* scales, const float* rescale, Tile<float> outputs,
                                              StreamPrefetcher prefetcher) {
  constexpr int vectors = block_size / lanes<float>;
  alignas(vector_bytes) std::uint32_t digits[Rows][decode_tile_keys];
  std::uint32_t signs[decode_tile_keys / bytes_in_lane] = {};
  const Index count = v.count;
  for (Index block = 0; block < v.columns / block_size; ++block) {
    HEADWISE_UNROLL for (Index key = 0; key < decode_tile_keys; key += lanes<float>) {
      const Floats scale = load_scales(scales, block, key);
      if constexpr (Format::has_signed_scale) {
        write(reinterpret_cast<std::byte*>(signs) + key, lowest_bytes(bits_as<Words>(bits_as<Integers>(scale) >> 31)));
      }
      const auto magnitude = bits_as<Floats>(bits_as<Words>(scale) & 0x7fff'ffffU);
      HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats rounded =
            multiply_add(load(weights + row * decode_tile_keys + key), magnitude, splat(weight_rounder));
        store(digits[row] + key, transpose_bytes(bits_as<Words>(rounded)));
      }
    }
    Words sums[Rows][vectors][digit_count] = {};
    for (Index first = 0; first < count; first += 2 * bytes_in_lane) {
      prefetcher.used<2 * bytes_in_lane * Format::bytes>();
      HEADWISE_UNROLL for (Index step = 0; step < 2 * bytes_in_lane; step += bytes_in_lane) {
        Words bytes[vectors];
        load_value_bytes<Format>(v, first + step, block,
                                 read<std::uint32_t>(reinterpret_cast<std::byte*>(signs) + first + step), bytes);
        HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
          HEADWISE_UNROLL for (int digit = 0; digit < digit_count; ++digit) {
            const Words weight = splat(digits[row][first + step + digit]);
            HEADWISE_UNROLL for (int i = 0; i < vectors; ++i) accumulate_bytes(sums[row][i][digit], weight, bytes[i]);
          }
        }
      }
    }
    HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
      HEADWISE_UNROLL for (int i = 0; i < vectors; ++i) {
        float* output = outputs.row(row) + block * block_size + i * lanes<float>;
        store(output, multiply_add(join_digits(sums[row][i]), splat(row_scales[row]), load(output) * rescale[row]));
      }
    }
  }
  return prefetcher;
}

/// Returns `visit.template operator()<Blocks<kind>>()`, or 0 for a format that is not scaled bytes.
template <class Result, class Visit>
HEADWISE_INLINE Result visit_byte_format(DType kind, const Visit& visit) {
  return visit_format(kind, [&]<DType Kind>() -> Result {
    if constexpr (format_v<Kind>.is_scaled_bytes) return visit.template operator()<Blocks<Kind>>();
    return 0;
  });
}

}  // namespace

void ByteProducts::allocate(Index max_rows, Worker& worker) {
  takes_keys_ = multiplies_bytes(problem_.k.dtype);
  takes_values_ = multiplies_bytes(problem_.v.dtype);
  if (!takes_keys_ && !takes_values_) return;
  const Index blocks = larger(problem_.head_size, problem_.value_size) / block_size;
  const Index rows = problem_.unit_rows();
  query_digits_ = worker.take<std::uint32_t>(max_rows * blocks * query_words);
  query_scales_ = worker.take<float>(max_rows);
  weight_scales_ = worker.take<float>(rows);
  weights_ = worker.take<float>(rows * decode_tile_keys);
  block_scales_ = worker.take<std::uint16_t>(blocks * decode_tile_keys);
}

void ByteProducts::load_query(Index row, const float* query) {
  if (!takes_keys_) return;
  Floats magnitudes = splat(min_magnitude);
  for (Index column = 0; column < problem_.head_size; column += lanes<float>) {
    magnitudes = larger_magnitude(magnitudes, load(query + column));
  }
  const float magnitude = largest_lane(magnitudes);
  query_scales_[row] = magnitude / max_query_integer;
  const Floats factor = splat(max_query_integer / magnitude);
  const auto zero = visit_byte_format<std::uint8_t>(problem_.k.dtype, []<class Format>() { return Format::zero; });
  const Index rows = problem_.unit_rows();
  const Index blocks = problem_.head_size / block_size;
  std::uint32_t* words = query_digits_ + (row / rows * rows * blocks + row % rows) * query_words;
  for (Index block = 0; block < blocks; ++block, words += rows * query_words) {
    Words sums{};
    HEADWISE_UNROLL for (Index place = 0; place < block_size; place += lanes<float>) {
      const Index column = block * block_size + place;
      const auto rounded = bits_as<ByteVector>(multiply_add(load(query + column), factor, splat(query_rounder)));
      const Words digits = transpose_bytes(bits_as<Words>(rounded - bits_as<ByteVector>(splat(digit_offsets))));
      store(words + place, digits);
      accumulate_bytes(sums, bits_as<Words>(splat(zero)), digits);
    }
    sums = -across_lanes<bytes_in_lane>(sums, Plus{});
    words[block_size] = sums[0];
    words[block_size + 1] = (sums[2] << 8U) + sums[1];
  }
}

template <class Format>
bool ByteProducts::score_as(Range rows, const Stream& k, Tile<float> scores, StreamPrefetcher& prefetcher) {
  const Index count = round_up(k.count, lanes<float>);
  const Index blocks = k.columns / block_size;
  gather_scales<Format>(k, block_scales_);
  // An infinite scale gives NaN, as the block's zeros would. Such a key has no say here, since it may be hidden.
  Floats largest_scales{};
  for (Index key = 0; key < count; key += lanes<float>) {
    Floats largest{};
    for (Index block = 0; block < blocks; ++block)
      largest = larger_magnitude(largest, load_scales(block_scales_, block, key));
    const Floats nan_or_zero = largest * 0.0F;
    largest_scales = maximum(largest + nan_or_zero, largest_scales);
    for (Index row = 0; row < rows.size(); ++row) store(scores.row(row) + key, nan_or_zero);
  }
  const float deviation =
      largest_lane(largest_scales) * Format::zero * __builtin_sqrtf(static_cast<float>(k.columns) / 12);
  for (Index row = rows.begin; row < rows.end; ++row) {
    if (!(query_scales_[row] * deviation <= max_score_deviation)) return false;
  }
  prefetcher = add_scores<Format>(query_digits_ + rows.begin * blocks * query_words, rows.size(), k, block_scales_,
                                  scores.data, prefetcher);
  for (Index row = 0; row < rows.size(); ++row) {
    const float scale = query_scales_[rows.begin + row];
    float* own = scores.row(row);
    HEADWISE_UNROLL for (Index key = 0; key < decode_tile_keys; key += lanes<float>)
        store(own + key, load(own + key) * scale);
  }
  return true;
}

template <class Format>
bool ByteProducts::add_weighted_as(Tile<float> weights, Index rows, const Stream& v, const float* rescale,
                                   Tile<float> sums, StreamPrefetcher& prefetcher) {
  const Index count = round_up(v.count, lanes<float>);
  const Index blocks = v.columns / block_size;
  gather_scales<Format>(v, block_scales_);
  Floats largest[tile_key_vectors] = {};
  Floats unusable{};
  HEADWISE_UNROLL for (int i = 0; i < tile_key_vectors; ++i) {
    for (Index block = 0; i * lanes<float> < count && block < blocks; ++block) {
      const Floats scale = load_scales(block_scales_, block, i * lanes<float>);
      largest[i] = larger_magnitude(largest[i], scale);
      // −128 cannot be negated.
      if constexpr (!Format::has_signed_scale) unusable = scale < 0.0F ? scale : unusable;
    }
    unusable = multiply_add(largest[i], Floats{}, unusable);
  }
  if (largest_lane(unusable) != 0) return false;

  // A block's scale goes into the weights. Past the tile's end a term is 0 or NaN, and has no say in the row's scale.
  for (Index row = 0; row < rows; ++row) {
    const float* own = weights.row(row);
    Floats terms{};
    HEADWISE_UNROLL for (int i = 0; i < tile_key_vectors; ++i) terms =
        maximum(load(own + i * lanes<float>) * largest[i], terms);
    const float term = maximum_of_lanes(terms)[0];
    if (term > 0 && term < min_magnitude) return false;
    const float magnitude = term > 0 ? term : 1;
    weight_scales_[row] = magnitude * (1 / max_weight_integer);
    const Floats factor = splat(max_weight_integer / magnitude);
    float* scaled = weights_ + row * decode_tile_keys;
    HEADWISE_UNROLL for (Index key = 0; key < decode_tile_keys; key += lanes<float>)
        store(scaled + key, load(own + key) * factor);
  }
  for_each_row_group(rows, [&, before = prefetcher]<int Rows>(Constant<Rows>, Index row) HEADWISE_LAMBDA {
    prefetcher = add_values<Format, Rows>(weights_ + row * decode_tile_keys, weight_scales_ + row, v, block_scales_,
                                          rescale + row, sums.from(row), before);
  });
  return true;
}

bool ByteProducts::score(Range rows, const Stream& k, Tile<float> scores, StreamPrefetcher& prefetcher) {
  return takes_keys_ && is_quantized(k.dtype) && visit_byte_format<bool>(k.dtype, [&]<class Format>() {
           return score_as<Format>(rows, k, scores, prefetcher);
         });
}

bool ByteProducts::add_weighted(Tile<float> weights, Index rows, const Stream& v, const float* rescale,
                                Tile<float> sums, StreamPrefetcher& prefetcher) {
  return takes_values_ && is_quantized(v.dtype) && visit_byte_format<bool>(v.dtype, [&]<class Format>() {
           return add_weighted_as<Format>(weights, rows, v, rescale, sums, prefetcher);
         });
}

}  // namespace headwise::cpu::HEADWISE_ISA
#endif
