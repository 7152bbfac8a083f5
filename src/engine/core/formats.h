// The table of stored formats: ggml's quantized blocks, each of which holds 32 numbers and begins with a float16 scale.
#pragma once

#include <string>

#include "engine/core/element.h"

namespace headwise {

inline constexpr Index block_size = 32;
inline constexpr Index scale_bytes = 2;

struct Format {
  DType type;
  const char* name;
  Index block_bytes;
  /// Whether each number is the scale times a signed byte, so that a product can take the bytes as they are.
  bool is_scaled_bytes;
  /// The definition of the format: number `place` of a block. The kernels' vector code is tested against it.
  double (*decode)(double scale, const std::byte* after_scale, Index place);
};

/// In the order of DType. The kernels do not compile until each row has its `Blocks` in cpu/kernels/formats/.
inline constexpr Format formats[] = {
    // 32 signed bytes.
    {DType::q8_0, "q8_0", 34, true,
     [](double scale, const std::byte* bytes, Index place) { return scale * read<std::int8_t>(bytes + place); }},
    // 16 bytes. Byte i holds integer i in its low half and integer i + 16 in its high half, each with 8 added.
    {DType::q4_0, "q4_0", 18, true,
     [](double scale, const std::byte* bytes, Index place) {
       const int both = read<std::uint8_t>(bytes + place % 16);
       return scale * ((place < 16 ? both % 16 : both / 16) - 8);
     }},
};

/// A row of the table, for use in constant expressions. Kernels must not refer to the table at run time, since its
/// functions would then be compiled with their instructions.
template <DType Kind>  // NOLINTNEXTLINE(modernize-avoid-c-style-cast): it takes the argument for a cast
inline constexpr Format format_v = formats[static_cast<int>(Kind) - static_cast<int>(formats[0].type)];

/// For messages: "q8_0 or q4_0".
[[nodiscard]] std::string format_names();

/// Throws InvalidType, with the names of the formats.
[[noreturn]] void fail_unknown_format(DType kind);

/// Returns `visit.template operator()<kind>()`. A kind that is not in the table throws.
template <int Row = 0, class Visit>
HEADWISE_INLINE constexpr auto visit_format(DType kind, const Visit& visit) {
  constexpr DType type = formats[Row].type;
  if constexpr (Row + 1 < std::extent_v<decltype(formats)>) {
    if (kind != type) return visit_format<Row + 1>(kind, visit);
  }
  if (kind != type) fail_unknown_format(kind);
  return visit.template operator()<type>();
}

HEADWISE_INLINE constexpr Index block_bytes(DType kind) {
  return visit_format(kind, []<DType Kind>() HEADWISE_LAMBDA { return format_v<Kind>.block_bytes; });
}

/// The bytes that `columns` numbers take, a multiple of the block's size.
HEADWISE_INLINE constexpr Index bytes_of_blocks(DType kind, Index columns) {
  return columns / block_size * block_bytes(kind);
}

/// Null for a type that is not in the table.
[[nodiscard]] const Format* find_format(DType type);

/// One number of a row of blocks.
[[nodiscard]] double read_quantized(const std::byte* row, DType kind, Index column);

}  // namespace headwise
