// The two products of few_rows.h, on keys and values where they lie: in any pages, and in their own type or blocks.
#pragma once

#include "engine/cpu/kernels/multiply.h"
#include "engine/cpu/kernels/quantize.h"

namespace headwise::cpu::HEADWISE_ISA {

inline constexpr Index rows_at_once = 4;
/// Enough to hide the latency of a multiply-add.
inline constexpr int sums_at_once = 8;

/// A tile's rows, each of adjacent elements. Without masks they are whole vectors.
struct Stream {
  /// Row i is at first + offsets[i]. The last repeats, to the end of a vector of them.
  std::uintptr_t first = 0;
  Index offsets[decode_tile_keys];
  DType dtype = DType::float32;
  Index count = 0;
  Index columns = 0;
  /// If the offsets are its multiples. Tile after tile they then stay as they are.
  Index stride = 0;
  bool is_even = false;

  HEADWISE_INLINE void point_at(const Source& source, Index rows) {
    const Strided only = source.only_run(rows);
    const bool is_known = is_even && only.data != nullptr && only.row_stride == stride && rows == count;
    first = reinterpret_cast<std::uintptr_t>(only.data);
    dtype = source.layout().dtype;
    if (is_known) return;
    is_even = only.data != nullptr;
    stride = only.row_stride;
    count = rows;
    source.for_each_run(rows, [&, base = first](Strided run, Range own) HEADWISE_LAMBDA {
      auto offset = static_cast<Index>(reinterpret_cast<std::uintptr_t>(run.data) - base);
      for (Index row = own.begin; row < own.end; ++row, offset += run.row_stride) offsets[row] = offset;
    });
    for (Index row = rows; row % lanes<float> != 0; ++row) offsets[row] = offsets[rows - 1];
  }

  [[nodiscard]] HEADWISE_INLINE const std::byte* row(Index index, Index byte = 0) const {
    return reinterpret_cast<const std::byte*>(first + byte + offsets[index]);  // NOLINT(performance-no-int-to-ptr)
  }
};

/// Reads a few vectors of a row, which begin at a multiple of their width.
template <class T, class S>
class Strip {
 public:
  /// The fewest columns that are worth one: in blocks, all that share a scale.
  static constexpr Index step = is_blocks<S> ? block_size : lanes<T>;

  HEADWISE_INLINE static constexpr Index bytes(Index columns) {
    if constexpr (is_blocks<S>) {
      return ceil_div(columns * S::bytes, block_size);
    } else {
      return columns * Index{sizeof(S)};
    }
  }

  HEADWISE_INLINE void start(const std::byte* row, Index column, Index width) {
    place_ = is_blocks<S> && width < block_size ? column & (block_size - 1) : 0;
    first_ = row + (is_blocks<S> ? (column >> 5) * bytes(block_size) : bytes(column));
  }

  /// Vector number `index`, in turn, where the row has `left` elements to go.
  HEADWISE_INLINE Vec<T> next(Index index, Index left) {
    const Index column = index * lanes<T>;
    if constexpr (is_blocks<S>) {
      const std::byte* block = first_ + column / block_size * S::bytes;
      if (column % block_size == 0) scale_ = S::scale(block);
      return S::numbers(block, place_ + column % block_size, scale_);
    } else {
      const std::byte* source = first_ + bytes(column);
      return has_masks && left < lanes<T> ? gather_as<T, S>(source, sizeof(S), left) : load_as<T, S>(source);
    }
  }

 private:
  const std::byte* first_ = nullptr;
  Index place_ = 0;
  Vec<T> scale_{};
};

/// Stretches of memory, in the order that they will be wanted.
class Stretches {
 public:
  struct Stretch {
    std::uintptr_t begin, end;
  };

  /// It has room for a tile's rows in all.
  HEADWISE_INLINE void add(const Source& source, Range rows, Index bytes) {
    source.from(rows.begin).for_each_run(rows.size(), [&](const Strided& run, Range own) HEADWISE_LAMBDA {
      const bool adjoin = run.row_stride == bytes;
      auto begin = reinterpret_cast<std::uintptr_t>(run.data);
      for (Index left = adjoin ? 1 : own.size(); left > 0; --left, begin += run.row_stride) {
        all_[count_++] = {begin, begin + (adjoin ? own.size() * bytes : bytes)};
      }
    });
  }

  /// The last has no end. With nothing to fetch, any address will do.
  [[nodiscard]] HEADWISE_INLINE const Stretch* finish() {
    all_[count_] = {count_ == 0 ? reinterpret_cast<std::uintptr_t>(all_) : all_[count_ - 1].end, UINTPTR_MAX};
    count_ = 0;
    return all_;
  }

 private:
  Stretch all_[decode_tile_keys + 1];
  Index count_ = 0;
};

/// Fetches two lists of stretches side by side, at the pace that keys and values are used. Memory serves two even
/// streams faster than it does one, or bursts.
class Fetcher {
 public:
  HEADWISE_INLINE Fetcher(const Stretches::Stretch* first, const Stretches::Stretch* second)
      : cursors_{{first->begin, first->end, first}, {second->begin, second->end, second}} {}

  template <Index Bytes>
  HEADWISE_INLINE void used() {
    HEADWISE_UNROLL for (Cursor& cursor : cursors_) {
      HEADWISE_UNROLL for (Index byte = 0; byte < Bytes / 2; byte += 64) prefetch(cursor.next + byte);
      cursor.next += ceil_div(Bytes, 2);
      if (cursor.next < cursor.end) [[likely]]
        continue;
      prefetch(cursor.end - 1);
      cursor.next = (++cursor.stretch)->begin;
      cursor.end = cursor.stretch->end;
    }
  }

 private:
  struct Cursor {
    std::uintptr_t next, end;
    const Stretches::Stretch* stretch;
  };

  Cursor cursors_[2];  // NOLINT(modernize-use-default-member-init): they come from the arguments
};

/// Several rows share a loaded vector, which the compiler would load for each. One row reads it within the instruction.
template <int Rows, class V>
HEADWISE_INLINE void add_product(V& sum, V a, V b) {
  if constexpr (Rows == 1) {
    sum = multiply_add(a, b, sum);
  } else {
    accumulate<Instruction::multiply_add>(sum, a, b);
  }
}

/// scores[row][key] = q[row]·k[key]. It writes whole vectors of keys, repeating the last.
template <class T, class S, int Rows>
Fetcher dot_products(Tile<T> q, const Stream& k, Tile<T> scores, Fetcher fetcher) {
  constexpr Index keys_at_once = smaller(sums_at_once / Rows, lanes<T>);
  constexpr Index width = Strip<T, S>::step;
  const Index whole = k.columns / width * width;
  for (Index first = 0; first < k.count; first += lanes<T>) {
    Vec<T> pairs[Rows][lanes<T> / 2];
    for (Index part = 0; part < lanes<T>; part += keys_at_once) {
      const std::byte* keys[keys_at_once];
      Vec<T> sums[Rows][keys_at_once] = {};
      HEADWISE_UNROLL for (Index key = 0; key < keys_at_once; ++key) keys[key] = k.row(first + part + key);
      const auto step = [&](Index column, Index left) HEADWISE_LAMBDA {
        fetcher.used<keys_at_once * Strip<T, S>::bytes(width)>();
        Strip<T, S> strips[keys_at_once];
        HEADWISE_UNROLL for (Index key = 0; key < keys_at_once; ++key) strips[key].start(keys[key], column, width);
        HEADWISE_UNROLL for (Index i = 0; i < width / lanes<T>; ++i) {
          // Two keys at a time share each load of q.
          HEADWISE_UNROLL for (Index key = 0; key < keys_at_once; key += 2) {
            const Vec<T> elements[] = {strips[key].next(i, left), strips[key + 1].next(i, left)};
            HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
              const Vec<T> query = load(q.row(row) + column + i * lanes<T>);
              add_product<Rows>(sums[row][key], query, elements[0]);
              add_product<Rows>(sums[row][key + 1], query, elements[1]);
            }
          }
        }
      };
      for (Index column = 0; column < whole; column += width) step(column, lanes<T>);
      if (has_masks && !is_blocks<S> && whole < k.columns) step(whole, k.columns % lanes<T>);
      HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
        HEADWISE_UNROLL for (Index key = 0; key < keys_at_once; key += 2) {
          pairs[row][(part + key) / 2] = join_pairs<1>(sums[row][key], sums[row][key + 1]);
        }
      }
    }
    HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) store(scores.row(row) + first, sum_each<T, 2>(pairs[row]));
  }
  return fetcher;
}

/// outputs[row] = rescale[row]·outputs[row] + Σ weights[row][key]·v[key], from `column` on. The weights fill whole
/// tiles.
template <class T, class S, int Rows, int Vectors = sums_at_once / Rows>
Fetcher weighted_sums(const T* weights, const Stream& v, const T* rescale, Tile<T> outputs, Fetcher fetcher,
                      Index column = 0) {
  constexpr Index width = Vectors * lanes<T>;
  constexpr Index strip_bytes = Strip<T, S>::bytes(width);
  constexpr Index keys_to_a_fetch = strip_bytes <= 32 ? 4 : clamped(128 / strip_bytes, 1, 2);
  // A narrow strip has too few sums, and so keeps several of each, for keys in turn.
  constexpr Index ways = clamped(sums_at_once / (Rows * Vectors), 1, 4);
  const Index zigzag_end = v.count / 16 * 16;
  for (; column + width - lanes<T> < v.columns; column += width) {
    Vec<T> sums[ways][Rows][Vectors] = {};
    const auto add_keys = [&](Index in_last) HEADWISE_LAMBDA {
      in_steps<4>(v.count, [&]<int Count>(Constant<Count>, Index first) HEADWISE_LAMBDA {
        // Steps go 0, 1, 3, 2. The processor would follow an even stride past the end of each page, and fetch rows that
        // nothing wants.
        if (Count == 4 && first < zigzag_end) first ^= (first >> 1) & 4;
        HEADWISE_UNROLL for (Index step = 0; step < Count; ++step) {
          if (step % keys_to_a_fetch == 0) fetcher.used<smaller(Count, keys_to_a_fetch) * strip_bytes>();
          Strip<T, S> strip;
          strip.start(v.row(first + step), column, width);
          HEADWISE_UNROLL for (int i = 0; i < Vectors; ++i) {
            const Vec<T> element = strip.next(i, i < Vectors - 1 ? lanes<T> : in_last);
            HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
              const T weight = weights[row * decode_tile_keys + first + step];
              add_product<Rows>(sums[step % ways][row][i], splat(weight), element);
            }
          }
        }
      });
    };
    if (has_masks && !is_blocks<S> && column + width > v.columns) {
      add_keys(v.columns % lanes<T>);
    } else {
      add_keys(lanes<T>);
    }
    HEADWISE_UNROLL for (int row = 0; row < Rows; ++row) {
      HEADWISE_UNROLL for (int i = 0; i < Vectors; ++i) {
        T* output = outputs.row(row) + column + i * lanes<T>;
        HEADWISE_UNROLL for (Index way = 1; way < ways; ++way) sums[0][row][i] += sums[way][row][i];
        store(output, multiply_add(load(output), splat(rescale[row]), sums[0][row][i]));
      }
    }
  }
  if constexpr (Vectors > 1 && (!is_blocks<S> || width > block_size)) {
    if (column < v.columns)
      return weighted_sums<T, S, Rows, Vectors / 2>(weights, v, rescale, outputs, fetcher, column);
  }
  return fetcher;
}

template <class T>
HEADWISE_INLINE bool can_stream(DType dtype) {
  return std::is_same_v<T, float> ? dtype != DType::float64 : dtype == DType::float64;
}

/// Calls `body(element type, row count, first row)` for each group of rows.
template <class T, class Body>
HEADWISE_INLINE void for_each_group(Index rows, DType dtype, const Body& body) {
  const auto groups = [&](auto tag) {
    for (Index first = 0; first < rows; first += rows_at_once) {
      switch (rows - first) {
        case 1:
          body(tag, Constant<1>{}, first);
          break;
        case 2:
          body(tag, Constant<2>{}, first);
          break;
        case 3:
          body(tag, Constant<3>{}, first);
          break;
        default:
          body(tag, Constant<rows_at_once>{}, first);
      }
    }
  };
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bfloat16) return groups(Tag<BFloat16>{});
    if (dtype == DType::float16) return groups(Tag<Float16>{});
    if (dtype == DType::q8_0) return groups(Tag<Blocks<DType::q8_0>>{});
    if (dtype == DType::q4_0) return groups(Tag<Blocks<DType::q4_0>>{});
  }
  return groups(Tag<T>{});
}

}  // namespace headwise::cpu::HEADWISE_ISA
