// Moves between the caller's tensors and the kernels' buffers. All types and strides end here.
#pragma once

#include "engine/core/worker.h"
#include "engine/cpu/kernels/simd/simd.h"
#include "engine/cpu/plans.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Rows of T whose elements are adjacent.
template <class T>
struct Tile {
  T* data;
  Index stride;

  [[nodiscard]] HEADWISE_INLINE T* row(Index index) const { return data + index * stride; }
  [[nodiscard]] HEADWISE_INLINE Tile from(Index index, Index column = 0) const { return {row(index) + column, stride}; }
  [[nodiscard]] HEADWISE_INLINE Strided strided() const {
    return {reinterpret_cast<std::byte*>(data), dtype_of<T>(), stride * Index{sizeof(T)}, sizeof(T)};
  }
};

/// Scratch memory for a tile whose rows do not alias in the cache.
template <class T>
HEADWISE_INLINE Tile<T> take_padded(Worker& worker, Index rows, Index columns) {
  const Index stride = padded_stride<T>(columns);
  return {worker.take<T>(rows * stride), stride};
}

/// The rows of a panel, wherever they lie. Entries past `count` repeat the last row, so they can be read too.
template <class T>
struct Scattered {
  std::byte* rows[panel_width<T>];
  Index count;
  DType dtype;
  Index column_stride;
};

/// How a product reads its broadcast operand: a few rows from end to end, or a few columns of every row.
enum class Walk : std::uint8_t { along_rows, down_columns };

template <class T>
struct Transfer {
  /// Converts to T, and fills each row's last vector up with zeros.
  static void load_rows(const Strided& source, Index rows, Index columns, Tile<T> destination);
  static void load_rows(const Source& source, Index rows, Index columns, Tile<T> destination);
  static void load_rows(const Scattered<T>& source, Index columns, Tile<T> destination);
  /// Multiplies by `factor`, and converts to the destination's type.
  static void store_rows(Tile<T> source, Index rows, Index columns, T factor, const Strided& destination);

  static bool can_read_in_place(const Strided& source, Walk walk);
  /// The rows where they lie if the kernels can read them well there, and otherwise a copy in `scratch`.
  static Tile<T> stage(const Source& source, Index rows, Index columns, Tile<T> scratch,
                       Walk walk = Walk::down_columns);

  /// Transposes: column c of the source's rows becomes row c of the panel, `width` lanes wide.
  static void load_panel(const Scattered<T>& source, Index width, Index columns, T factor, Tile<T> panel);
  /// Multiplies each lane by its factor. A factor of 0 gives 0, even from NaN.
  static void store_panel(Tile<T> panel, Index columns, const T* factors, const Scattered<T>& destination);
  /// Adds to rows of T, one after another, so they may coincide.
  static void add_panel(Tile<T> panel, Index columns, T factor, const Scattered<T>& destination);

  /// From any type and strides to any others, quantized ones included.
  static void copy(const Strided& source, const Strided& destination, Index rows, Index columns);
};

}  // namespace headwise::cpu::HEADWISE_ISA
