#include "engine/cpu/kernels/gemv/block_products.h"

#include "engine/cpu/kernels/gemv/row_products.h"

namespace headwise::cpu::HEADWISE_ISA {
namespace {

constexpr Index query_words = digit_words<block_size>;
constexpr Index weight_words = digit_words<decode_tile_keys>;

/// From this magnitude up, a scale and its reciprocal are normal. A smaller query has no effect on the weights.
constexpr float min_magnitude = 0x1p-100F;

/// A smaller step counts as this, so that its square does not underflow.
constexpr float min_step = 0x1p-60F;

/// Below this, no sum of a query's products with integers overflows, even with block_tile_excess.
constexpr float max_query = 0x1p80F;

/// The most that rounding a query to digits may move a score, and so the log-sum-exp, as a standard deviation.
constexpr float max_digit_deviation = 1e-4F;

/// A real key's norm is seldom less than this share of what its scales allow.
constexpr float least_norm_share = 0.3F;

/// What a block of values counts for beside the errors of the scores, as a multiple of its largest square. It is enough
/// for a block with one large channel. Normal values that do not cancel pass with any scores that pairs may take.
constexpr float block_square_share = 1.8F;

/// The largest absolute value of `count` numbers, or NaN if there is one.
HEADWISE_INLINE float largest_of(const float* numbers, Index count) {
  Floats largest{};
  for (Index place = 0; place < count; place += lanes<float>)
    largest = larger_magnitude(largest, load(numbers + place));
  return across_lanes(largest, [](Floats a, Floats b) HEADWISE_LAMBDA { return larger_magnitude(a, b); })[0];
}

template <int Parity>
struct EveryOtherLane {
  static consteval int source(int lane) { return 2 * lane + Parity; }
};

/// Calls `body(key)` for each vector of a whole tile.
template <class Body>
HEADWISE_INLINE void for_each_vector(const Body& body) {
  HEADWISE_UNROLL for (Index key = 0; key < decode_tile_keys; key += lanes<float>) body(key);
}

/// Calls `body.template operator()<method>()`, for a method that this instruction set has.
template <class Body>
HEADWISE_INLINE void visit_method(Instruction method, const Body& body) {
#if defined(HEADWISE_ISA_avx2)
  if (method == Instruction::vpmaddwd) return body.template operator()<Instruction::vpmaddwd>();
#endif
#if !defined(HEADWISE_ISA_portable)
  if (method == Instruction::dot_bytes) return body.template operator()<Instruction::dot_bytes>();
#endif
  static_cast<void>(method);
  body.template operator()<Instruction::multiply_add>();
}

}  // namespace

BlockProducts::Side::Side(DType dtype, Instruction method) : method(method) {
  if (method == Instruction::multiply_add && (can_stream<float>(dtype) || !is_quantized(dtype))) return;
  format = find_format(dtype);
  float_loaders = square_loaders(dtype, true);
  loaders = square_loaders(dtype, method != Instruction::dot_bytes);
}

BlockProducts::BlockProducts(const ScannedProblem& problem, const BlockMethods& methods, Index max_rows, Worker& worker)
    : keys_(problem.k.dtype, methods.scores),
      values_(problem.v.dtype, methods.values),
      unit_rows_(problem.unit_rows()),
      key_blocks_(problem.head_size / block_size) {
  if (keys_.format == nullptr && values_.format == nullptr) return;
  const Index blocks = larger(problem.head_size, problem.value_size) / block_size;
  const auto take_tile = [&](Index rows, Index columns = decode_tile_keys) {
    return Tile<float>{worker.take<float>(rows * columns), columns};
  };
  query_words_ = worker.take<std::uint32_t>(max_rows * key_blocks_ * query_words);
  query_sums_ = take_tile(max_rows, key_blocks_);
  query_magnitudes_ = take_tile(max_rows, key_blocks_);
  unit_magnitudes_ = take_tile(max_rows / unit_rows_, key_blocks_);
  score_errors_ = worker.take<float>(max_rows / unit_rows_);
  weight_words_ = worker.take<std::uint32_t>(unit_rows_ * weight_words);
  row_scales_ = worker.take<float>(unit_rows_);
  scaled_weights_ = take_tile(unit_rows_);
  headers_ = worker.take<std::byte>(2 * scale_bytes * blocks * decode_tile_keys);
  scales_ = take_tile(blocks);
  centres_ = take_tile(blocks);
  norms_ = take_tile(blocks);
  largest_ = take_tile(1).data;
  squares_ = worker.take<Square>(decode_tile_keys / block_size);
}

void BlockProducts::load_query(Index row, const float* query) {
  const Index unit = row / unit_rows_;
  const Index place = row % unit_rows_;
  for (Index block = 0; keys_.format != nullptr && block < key_blocks_; ++block, query += block_size) {
    const Floats magnitude = larger_magnitude(splat(largest_of(query, block_size)), splat(min_magnitude));
    query_magnitudes_.row(row)[block] = magnitude[0];
    float& largest = unit_magnitudes_.row(unit)[block];
    largest = larger_magnitude(magnitude, splat(place == 0 ? 0 : largest))[0];
    if (keys_.format->has_minimum) {
      Floats sum{};
      HEADWISE_UNROLL for (Index i = 0; i < block_size; i += lanes<float>) sum += load(query + i);
      query_sums_.row(row)[block] = total_of(sum);
    }
    const auto factor = [all = block_tile_excess(keys_.method) / magnitude](Index) HEADWISE_LAMBDA { return all; };
    std::uint32_t* words = query_words_ + ((unit * key_blocks_ + block) * unit_rows_ + place) * query_words;
    if (keys_.method == Instruction::dot_bytes) cut_into_digits<block_size>(query, factor, keys_.format->zero, words);
    if (keys_.method == Instruction::vpmaddwd) cut_into_pairs<block_size, false>(query, factor, words);
  }
}

template <class Header>
void BlockProducts::load_headers_as(const Format& format, const Stream& rows) {
  gather_headers(rows, format.block_bytes, reinterpret_cast<Header*>(headers_));
  const Index end = round_up(rows.count, block_size);
  Floats largest[decode_tile_keys / lanes<float>] = {};
  for (Index block = 0; block < rows.columns / block_size; ++block) {
    const std::byte* headers = headers_ + block * decode_tile_keys * sizeof(Header);
    float* const scales = scales_.row(block);
    for_each_vector([&](Index key) HEADWISE_LAMBDA {
      const auto widened = [&](Index vector) HEADWISE_LAMBDA {
        return key < end ? load_as<float, Float16>(headers + key * sizeof(Header) + vector * sizeof(Halves)) : Floats{};
      };
      constexpr bool has_minimum = sizeof(Header) > scale_bytes;
      const Floats scale = has_minimum ? shuffle<EveryOtherLane<0>>(widened(0), widened(1)) : widened(0);
      Floats& own = largest[key / lanes<float>];
      if constexpr (has_minimum) {
        const Floats minimum = shuffle<EveryOtherLane<1>>(widened(0), widened(1));
        const Floats centre = multiply_add(scale, splat<float>(format.zero), minimum);
        store(centres_.row(block) + key, centre);
        own = multiply_add(centre, Floats{}, own);
      }
      store(scales + key, scale);
      own = larger_magnitude(own, scale);
    });
  }
  for_each_vector([&](Index key) HEADWISE_LAMBDA {
    store(largest_ + key, multiply_add(largest[key / lanes<float>], Floats{}, largest[key / lanes<float>]));
  });
}

void BlockProducts::load_headers(const Format& format, const Stream& rows) {
  if (format.has_minimum) {
    load_headers_as<std::uint32_t>(format, rows);
  } else {
    load_headers_as<std::uint16_t>(format, rows);
  }
}

float BlockProducts::score_deviation(Index unit, Index keys, bool has_norms) const {
  const auto most = static_cast<float>(keys_.format->zero * keys_.format->zero * block_size);
  Floats variances[decode_tile_keys / lanes<float>] = {};
  for (Index block = 0; block < key_blocks_; ++block) {
    const float magnitude = unit_magnitudes_.row(unit)[block];
    for_each_vector([&](Index key) HEADWISE_LAMBDA {
      const Floats step = load(scales_.row(block) + key) * magnitude;
      Floats& variance = variances[key / lanes<float>];
      variance = multiply_add(step * step, has_norms ? load(norms_.row(block) + key) : splat(most), variance);
    });
  }
  // A key that is not finite has no say here, since it may be hidden.
  Floats worst{};
  for_each_vector([&](Index key) HEADWISE_LAMBDA {
    const Floats variance = variances[key / lanes<float>];
    const auto counts = (lane_numbers<float>() < static_cast<float>(keys - key)) & (load(largest_ + key) > 0.0F);
    worst = (counts & (variance > worst)) ? variance : worst;
  });
  return __builtin_sqrtf(maximum_of_lanes(worst)[0] * (1.0F / 12));
}

template <Instruction Method>
void BlockProducts::score_with(Tile<float> queries, Range rows, const Stream& k, Tile<float> scores, bool wants_norms,
                               StreamPrefetcher& prefetcher) {
  constexpr bool is_float = Method == Instruction::multiply_add;
  LoadSquares* const load_squares = (is_float ? keys_.float_loaders : keys_.loaders).keys;
  const std::uint32_t* words = is_float ? reinterpret_cast<const std::uint32_t*>(queries.row(rows.begin))
                                        : query_words_ + rows.begin * key_blocks_ * query_words;
  const Index row_stride = is_float ? queries.stride : query_words;
  // A key that is not finite gives NaN, as its zeros times an infinite scale would.
  for (Index row = 0; row < rows.size(); ++row) {
    for_each_vector([&](Index key) HEADWISE_LAMBDA { store(scores.row(row) + key, load(largest_ + key) * 0.0F); });
  }
  for (Index block = 0; block < key_blocks_; ++block, words += is_float ? block_size : unit_rows_ * query_words) {
    load_squares(k, block, squares_, prefetcher);
    const float* scales = scales_.row(block);
    for_each_row_group<block_tile_rows<Method>>(rows.size(), [&]<int Rows>(Constant<Rows>,
                                                                           Index first) HEADWISE_LAMBDA {
      const Tile<float> magnitudes = query_magnitudes_.from(rows.begin + first, block);
      float* const norms = wants_norms && first == 0 ? norms_.row(block) : nullptr;
      for (Index key = 0; key < k.count; key += 2 * lanes<float>) {
        Floats products[Rows][2];
        const Words* integers = squares_[key / block_size][0] + key % block_size / lanes<float>;
        block_tile<Method>(
            {words + first * row_stride, row_stride, block_size, integers, 1, norms == nullptr ? nullptr : norms + key},
            products);
        HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
          const Floats scale = load(scales + key + i * lanes<float>) * (1 / block_tile_excess(Method));
          HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
            float* score = scores.data + (first + row) * decode_tile_keys + key + i * lanes<float>;
            store(score, multiply_add(products[row][i], is_float ? scale : scale * *magnitudes.row(row), load(score)));
          }
        }
      }
    });
  }
  for (Index row = 0; keys_.format->has_minimum && row < rows.size(); ++row) {
    float* own = scores.row(row);
    Floats totals[decode_tile_keys / lanes<float>];
    for_each_vector([&](Index key) HEADWISE_LAMBDA { totals[key / lanes<float>] = load(own + key); });
    for (Index block = 0; block < key_blocks_; ++block) {
      const Floats sum = splat(query_sums_.row(rows.begin + row)[block]);
      for_each_vector([&](Index key) HEADWISE_LAMBDA {
        totals[key / lanes<float>] = multiply_add(load(centres_.row(block) + key), sum, totals[key / lanes<float>]);
      });
    }
    for_each_vector([&](Index key) HEADWISE_LAMBDA { store(own + key, totals[key / lanes<float>]); });
  }
}

bool BlockProducts::score(Tile<float> queries, Range rows, const Stream& k, Tile<float> scores,
                          StreamPrefetcher& prefetcher) {
  if (keys_.format == nullptr) return false;
  const Index unit = rows.begin / unit_rows_;
  score_errors_[unit] = 0;
  for (Index block = 0; block < key_blocks_; ++block) {
    if (!(unit_magnitudes_.row(unit)[block] < max_query)) return false;
  }
  load_headers(*keys_.format, k);
  if (keys_.tries_integers(k)) {
    const bool is_coarse = keys_.method == Instruction::vpmaddwd;
    const float limit = (is_coarse ? max_deviation : max_digit_deviation) * block_tile_excess(keys_.method);
    const float bound = score_deviation(unit, k.count, false);
    // The keys' norms come with the products, which are wasted if they then turn out too large.
    if (bound * (is_coarse ? least_norm_share : 1) <= limit) {
      visit_method(keys_.method, [&]<Instruction Method>() {
        score_with<Method>(queries, rows, k, scores, bound > limit, prefetcher);
      });
      const float deviation = bound <= limit ? bound : score_deviation(unit, k.count, true);
      if (deviation <= limit) {
        if (is_coarse) score_errors_[unit] = deviation / block_tile_excess(keys_.method);
        return true;
      }
    }
  }
  if (can_stream<float>(k.dtype)) return false;
  score_with<Instruction::multiply_add>(queries, rows, k, scores, false, prefetcher);
  return true;
}

/// Whether many values have one block far larger than another. The weights' integers must suit the largest, so with
/// pairs such rows would often need a second attempt.
bool BlockProducts::has_uneven_blocks(const Stream& v) const {
  Floats uneven{};
  for_each_vector([&](Index key) HEADWISE_LAMBDA {
    Floats smallest = load(largest_ + key);
    for (Index block = 0; block < v.columns / block_size; ++block) {
      const Floats scale = absolute(load(scales_.row(block) + key));
      smallest = scale < smallest ? scale : smallest;
    }
    uneven += smallest * 3.0F < load(largest_ + key) ? splat(1.0F) : Floats{};
  });
  return total_of(uneven) * 4 > decode_tile_keys;
}

bool BlockProducts::scale_weights(Tile<float> weights, Index rows, Index keys) {
  if (!(largest_of(largest_, keys) >= 0)) return false;
  const float excess = block_tile_excess(values_.method);
  const float step = 1 / excess;
  for (Index row = 0; row < rows; ++row) {
    const float* own = weights.row(row);
    Floats terms{};
    for_each_vector([&](Index key) HEADWISE_LAMBDA { terms = maximum(load(own + key) * load(largest_ + key), terms); });
    const float term = maximum_of_lanes(terms)[0];
    if (term > 0 && term < min_magnitude) return false;
    row_scales_[row] = term * step;
    const Floats factor = splat(excess / (term > 0 ? term : 1));
    for_each_vector([&](Index key)
                        HEADWISE_LAMBDA { store(scaled_weights_.row(row) + key, load(own + key) * factor); });
  }
  return true;
}

/// Rescales the sums, and adds the products of the weights and the integers.
template <Instruction Method>
void BlockProducts::add_weighted(const WeightedSums<float>& rows, const Stream& v, StreamPrefetcher& prefetcher) {
  constexpr bool is_float = Method == Instruction::multiply_add;
  LoadSquares* const load_squares = (is_float ? values_.float_loaders : values_.loaders).values;
  const auto [weights, count, rescale, sums, variances, unit] = rows;
  const Index squares = ceil_div(v.count, block_size);
  const std::uint32_t zero = values_.format->zero;
  Floats norms{};
  for (Index block = 0; block < v.columns / block_size; ++block) {
    const auto scales = [own = scales_.row(block)](Index key) HEADWISE_LAMBDA { return load(own + key); };
    for (Index row = 0; row < count; ++row) {
      const float* own = (is_float ? weights : scaled_weights_).row(row);
      std::uint32_t* words = weight_words_ + row * weight_words;
      if constexpr (is_float) {
        for_each_vector([&](Index key)
                            HEADWISE_LAMBDA { store(words + key, bits_as<Words>(load(own + key) * scales(key))); });
      } else if constexpr (Method == Instruction::vpmaddwd) {
        cut_into_pairs<decode_tile_keys, true>(own, scales, words);
      } else {
        cut_into_digits<decode_tile_keys>(own, scales, zero, words);
      }
    }
    load_squares(v, block, squares_, prefetcher);
    for_each_row_group<block_tile_rows<Method>>(
        count, [&, sums = sums, rescale = rescale]<int Rows>(Constant<Rows>, Index first) HEADWISE_LAMBDA {
          for (Index vector = 0; vector < square_vectors; vector += 2) {
            Floats products[Rows][2];
            const bool wants_norms = Method == Instruction::vpmaddwd && first == 0;
            block_tile<Method>({weight_words_ + first * weight_words, weight_words, decode_tile_keys,
                                squares_[0][0] + vector, squares, wants_norms ? norms_.data : nullptr},
                               products);
            if (wants_norms) norms += load(norms_.data) + load(norms_.data + lanes<float>);
            HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
              if constexpr (are_channels_split)
                interleave<lanes<float>, lanes<float> / 2>(products[row][0], products[row][1]);
              const Floats scale = splat(is_float ? 1 / block_tile_excess(Method) : row_scales_[first + row]);
              HEADWISE_UNROLL for (int i = 0; i < 2; ++i) {
                float* sum = sums.row(first + row) + block * block_size +
                             (are_channels_split ? vector / 2 + 2 * i : vector + i) * lanes<float>;
                store(sum, multiply_add(products[row][i], scale, load(sum) * rescale[first + row]));
              }
            }
          }
        });
  }
  // Digits are so fine that they can do without the true norm.
  const float norm =
      Method == Instruction::vpmaddwd ? total_of(norms) : static_cast<float>(v.count * v.columns * zero * zero);
  for (Index row = 0; !is_float && row < count; ++row) {
    const float step = row_scales_[row] > 0 && row_scales_[row] < min_step ? min_step : row_scales_[row];
    variances[row] += step * step * norm * (1.0F / 6);
  }
}

void BlockProducts::add_score_errors(const WeightedSums<float>& rows, Index blocks) const {
  const auto zero = static_cast<float>(values_.format->zero);
  Floats squares[decode_tile_keys / lanes<float>] = {};
  for (Index block = 0; block < blocks; ++block) {
    for_each_vector([&](Index key) HEADWISE_LAMBDA {
      const Floats largest = load(scales_.row(block) + key) * zero;
      // All 32 numbers share a centre, so it counts for more.
      const Floats centre = values_.format->has_minimum ? load(centres_.row(block) + key) * 2.0F : Floats{};
      Floats& own = squares[key / lanes<float>];
      own = multiply_add(largest, largest, multiply_add(centre, centre, own));
    });
  }
  const float factor = block_square_share * score_errors_[rows.unit] * score_errors_[rows.unit];
  for (Index row = 0; row < rows.count; ++row) {
    Floats terms{};
    for_each_vector([&](Index key) HEADWISE_LAMBDA {
      const Floats weights = load(rows.weights.row(row) + key);
      terms = multiply_add(weights * weights, squares[key / lanes<float>], terms);
    });
    rows.variances[row] += factor * total_of(terms);
  }
}

void BlockProducts::add_centres(const WeightedSums<float>& rows, Index blocks) const {
  for_each_row_group<4>(rows.count, [&]<int Rows>(Constant<Rows>, Index first) HEADWISE_LAMBDA {
    for (Index block = 0; block < blocks; ++block) {
      Floats totals[Rows] = {};
      for_each_vector([&](Index key) HEADWISE_LAMBDA {
        const Floats centres = load(centres_.row(block) + key);
        HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) totals[row] =
            multiply_add(load(rows.weights.row(first + row) + key), centres, totals[row]);
      });
      HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats total = splat(total_of(totals[row]));
        float* own = rows.sums.row(first + row) + block * block_size;
        HEADWISE_UNROLL for (Index place = 0; place < block_size; place += lanes<float>)
            store(own + place, load(own + place) + total);
      }
    }
  });
}

bool BlockProducts::add_values(const WeightedSums<float>& rows, const Stream& v, StreamPrefetcher& prefetcher) {
  if (values_.format == nullptr) return false;
  load_headers(*values_.format, v);
  for (Index row = 0; row < rows.count; ++row) {
    for (Index key = round_up(v.count, lanes<float>); key < decode_tile_keys; key += lanes<float>)
      store(rows.weights.row(row) + key, Floats{});
  }
  if (keys_.format != nullptr && score_errors_[rows.unit] > 0) add_score_errors(rows, v.columns / block_size);
  const bool takes_integers = values_.tries_integers(v) &&
                              (values_.method == Instruction::dot_bytes || !has_uneven_blocks(v)) &&
                              scale_weights(rows.weights, rows.count, v.count);
  if (!takes_integers && can_stream<float>(v.dtype)) return false;
  visit_method(takes_integers ? values_.method : Instruction::multiply_add,
               [&]<Instruction Method>() { add_weighted<Method>(rows, v, prefetcher); });
  if (values_.format->has_minimum) add_centres(rows, v.columns / block_size);
  return true;
}

}  // namespace headwise::cpu::HEADWISE_ISA
