#include "engine/cpu/kernels/block_products.h"

#include "engine/cpu/kernels/pairs.h"

#if defined(HEADWISE_ISA_avx512) || defined(HEADWISE_ISA_wide)
#include "engine/cpu/kernels/block_bytes.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr int digit_count = 3;
/// A register tile has three sums for each row, on one vector of keys or on a whole block of values.
constexpr int byte_tile_rows = 4;
constexpr int tile_key_vectors = decode_tile_keys / lanes<float>;
/// A block of a query has four words for each four channels: one for each digit, and one that is unused. Two more are
/// where the lowest digit's sum and the others' start, which makes up for the keys' integers being unsigned.
constexpr Index query_words = block_size + 2;

/// Adding 2²³ rounds a positive float to an integer, whose digits are then the lowest three bytes.
constexpr float weight_rounder = 0x1p23F;
constexpr float most_weight_units = 0x1p23F - 8;
/// A query's digits are signed. They come with these offsets, which are then taken off byte by byte.
constexpr std::uint32_t digit_offsets = 0x40'80'80;
constexpr float query_rounder = 0x1p23F + digit_offsets;
constexpr float most_query_units = 0x1p23F - digit_offsets - 8;

/// From this magnitude up, a unit and its reciprocal are normal. A smaller query has no effect on the weights.
constexpr float least_magnitude = 0x1p-100F;

/// The most that rounding a query may move a score, as a standard deviation, were all of a key's numbers as large as
/// its largest. Past that, a tile takes float32.
constexpr float most_score_deviation = 1e-4F;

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

/// Calls `body(row count, first row)` for the rows of each register tile.
template <class Body>
HEADWISE_INLINE void for_each_byte_tile(Index rows, const Body& body) {
  Index first = 0;
  for (; first + byte_tile_rows <= rows; first += byte_tile_rows) body(Constant<byte_tile_rows>{}, first);
  for_each_constant<byte_tile_rows - 1>([&]<int Fewer>(Constant<Fewer>) HEADWISE_LAMBDA {
    if (rows - first == Fewer + 1) body(Constant<Fewer + 1>{}, first);
  });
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

/// Adds to the scores, in the queries' units. `digits` is [blocks × rows × query_words].
template <class Format>
[[gnu::noinline]] Fetcher add_scores(const std::uint32_t* digits, Index rows, const Stream& k,
                                     const std::uint16_t* scales, float* scores, Fetcher fetcher) {
  const Index blocks = k.columns / block_size;
  for (Index first = 0; first < k.count; first += lanes<float>) {
    for (Index block = 0; block < blocks; ++block) {
      fetcher.used<lanes<float> / 2 * Format::bytes>();
      Words bytes[block_size / bytes_in_lane];
      load_key_bytes<Format>(k, first, block, bytes);
      fetcher.used<lanes<float> / 2 * Format::bytes>();
      const Floats scale = load_scales(scales, block, first);
      for_each_byte_tile(rows, [&]<int Rows>(Constant<Rows>, Index row) HEADWISE_LAMBDA {
        add_block_scores<Rows>(digits + (block * rows + row) * query_words, bytes, scale,
                               scores + row * decode_tile_keys + first);
      });
    }
  }
  return fetcher;
}

/// Updates the sums of a few rows, whose weights are in their units.
template <class Format, int Rows>
[[gnu::noinline]] Fetcher add_values(const float* weights, const float* units, const Stream& v,
                                     const std::uint16_t* scales, const float* rescale, Tile<float> outputs,
                                     Fetcher fetcher) {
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
      fetcher.used<2 * bytes_in_lane * Format::bytes>();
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
        store(output, multiply_add(join_digits(sums[row][i]), splat(units[row]), load(output) * rescale[row]));
      }
    }
  }
  return fetcher;
}

}  // namespace

BlockProducts::BlockProducts(const ScannedProblem& problem, Index most_rows, Worker& worker)
    : problem_(problem),
      takes_keys_(multiplies_bytes(problem.k.dtype)),
      takes_values_(multiplies_bytes(problem.v.dtype)) {
  if (!takes_keys_ && !takes_values_) return;
  const Index blocks = larger(problem.head_size, problem.value_size) / block_size;
  const Index rows = problem.unit_rows();
  query_digits_ = worker.take<std::uint32_t>(most_rows * blocks * query_words);
  query_units_ = worker.take<float>(most_rows);
  weight_units_ = worker.take<float>(rows);
  weights_ = worker.take<float>(rows * decode_tile_keys);
  scales_ = worker.take<std::uint16_t>(blocks * decode_tile_keys);
}

void BlockProducts::load_query(Index row, const float* query) {
  if (!takes_keys_) return;
  Floats magnitudes = splat(least_magnitude);
  for (Index column = 0; column < problem_.head_size; column += lanes<float>) {
    magnitudes = larger_magnitude(magnitudes, load(query + column));
  }
  const float magnitude = largest_lane(magnitudes);
  query_units_[row] = magnitude / most_query_units;
  const Floats factor = splat(most_query_units / magnitude);
  const std::uint8_t zero = visit_blocks(problem_.k.dtype, []<class Format>(Tag<Format>) { return Format::zero; });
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
bool BlockProducts::score_as(Range rows, const Stream& k, Tile<float> scores, Fetcher& fetcher) {
  const Index count = round_up(k.count, lanes<float>);
  const Index blocks = k.columns / block_size;
  gather_scales<Format>(k, scales_);
  // An infinite scale gives NaN, as the block's zeros would. Such a key has no say here, since it may be hidden.
  Floats largest_scales{};
  for (Index key = 0; key < count; key += lanes<float>) {
    Floats largest{};
    for (Index block = 0; block < blocks; ++block)
      largest = larger_magnitude(largest, load_scales(scales_, block, key));
    const Floats nan_or_zero = largest * 0.0F;
    largest_scales = maximum(largest + nan_or_zero, largest_scales);
    for (Index row = 0; row < rows.size(); ++row) store(scores.row(row) + key, nan_or_zero);
  }
  const float deviation =
      largest_lane(largest_scales) * Format::zero * __builtin_sqrtf(static_cast<float>(k.columns) / 12);
  for (Index row = rows.begin; row < rows.end; ++row) {
    if (!(query_units_[row] * deviation <= most_score_deviation)) return false;
  }
  fetcher = add_scores<Format>(query_digits_ + rows.begin * blocks * query_words, rows.size(), k, scales_, scores.data,
                               fetcher);
  for (Index row = 0; row < rows.size(); ++row) {
    const float unit = query_units_[rows.begin + row];
    float* own = scores.row(row);
    HEADWISE_UNROLL for (Index key = 0; key < decode_tile_keys; key += lanes<float>)
        store(own + key, load(own + key) * unit);
  }
  return true;
}

template <class Format>
bool BlockProducts::add_weighted_as(Tile<float> weights, Index rows, const Stream& v, const float* rescale,
                                    Tile<float> sums, Fetcher& fetcher) {
  const Index count = round_up(v.count, lanes<float>);
  const Index blocks = v.columns / block_size;
  gather_scales<Format>(v, scales_);
  Floats largest[tile_key_vectors] = {};
  Floats unusable{};
  HEADWISE_UNROLL for (int i = 0; i < tile_key_vectors; ++i) {
    for (Index block = 0; i * lanes<float> < count && block < blocks; ++block) {
      const Floats scale = load_scales(scales_, block, i * lanes<float>);
      largest[i] = larger_magnitude(largest[i], scale);
      // −128 cannot be negated.
      if constexpr (!Format::has_signed_scale) unusable = scale < 0.0F ? scale : unusable;
    }
    unusable = multiply_add(largest[i], Floats{}, unusable);
  }
  if (largest_lane(unusable) != 0) return false;

  // A block's scale goes into the weights. Past the tile's end a term is 0 or NaN, and has no say in the unit.
  for (Index row = 0; row < rows; ++row) {
    const float* own = weights.row(row);
    Floats terms{};
    HEADWISE_UNROLL for (int i = 0; i < tile_key_vectors; ++i) terms =
        maximum(load(own + i * lanes<float>) * largest[i], terms);
    const float term = across_lanes(terms, [](Floats a, Floats b) HEADWISE_LAMBDA { return maximum(a, b); })[0];
    if (term > 0 && term < least_magnitude) return false;
    const float magnitude = term > 0 ? term : 1;
    weight_units_[row] = magnitude * (1 / most_weight_units);
    const Floats factor = splat(most_weight_units / magnitude);
    float* scaled = weights_ + row * decode_tile_keys;
    HEADWISE_UNROLL for (Index key = 0; key < decode_tile_keys; key += lanes<float>)
        store(scaled + key, load(own + key) * factor);
  }
  for_each_byte_tile(rows, [&, before = fetcher]<int Rows>(Constant<Rows>, Index row) HEADWISE_LAMBDA {
    fetcher = add_values<Format, Rows>(weights_ + row * decode_tile_keys, weight_units_ + row, v, scales_,
                                       rescale + row, sums.from(row), before);
  });
  return true;
}

bool BlockProducts::score(Range rows, const Stream& k, Tile<float> scores, Fetcher& fetcher) {
  return takes_keys_ && is_quantized(k.dtype) &&
         visit_blocks(k.dtype, [&]<class Format>(Tag<Format>) { return score_as<Format>(rows, k, scores, fetcher); });
}

bool BlockProducts::add_weighted(Tile<float> weights, Index rows, const Stream& v, const float* rescale,
                                 Tile<float> sums, Fetcher& fetcher) {
  return takes_values_ && is_quantized(v.dtype) && visit_blocks(v.dtype, [&]<class Format>(Tag<Format>) {
           return add_weighted_as<Format>(weights, rows, v, rescale, sums, fetcher);
         });
}

}  // namespace headwise::cpu::HEADWISE_ISA
#endif
