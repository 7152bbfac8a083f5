
#include <gtest/gtest.h>

#include <algorithm>

#include "cases.h"
#include "engine/core/views.h"

namespace headwise::test {
namespace {

using testing::IsSubstring;

/// The address of each byte of each element, in order.
std::vector<const std::byte*> bytes_of(const TensorView& view) {
  std::vector<const std::byte*> bytes;
  for (Index index = 0; index < element_count(view.shape); ++index) {
    for (Index byte = 0; byte < size_of(view.dtype); ++byte)
      bytes.push_back(slice_address(view, view.shape.rank(), index) + byte);
  }
  std::ranges::sort(bytes);
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  Random random(1);
  const std::vector<std::byte> memory(1 << 12);
  const auto draw = [&] {
    const DType type = std::array{DType::boolean, DType::float16, DType::float32}.at(random.below(3));
    TensorView view(memory.data() + 2000 + random.below(40), type, {}, {});
    for (Index axis = random.below(4); axis > 0; --axis) {
      view.shape.push_back(random.below(5));
      view.strides.push_back(random.below(41) - 20);
    }
    return view;
  };
  int shared = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorView first = draw();
    const TensorView second = draw();
    const auto bytes = bytes_of(first);
    const bool share = std::ranges::find_first_of(bytes, bytes_of(second)) != bytes.end();
    ASSERT_EQ(overlaps(first, second), share) << trial;
    ASSERT_EQ(overlaps_itself(first), std::ranges::adjacent_find(bytes) != bytes.end()) << trial;
    shared += static_cast<int>(share);
  }
  EXPECT_GT(shared, 2000);
}

TEST(Overlap, TellsTheLongPartsOfAPackedTensorApart) {
  const float first = 0;
  constexpr Index length = max_length;
  const auto part = [&](Index index) {
    const auto address = reinterpret_cast<std::uintptr_t>(&first) + index * 64 * sizeof(float);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): nothing is read.
    return TensorView(reinterpret_cast<const float*>(address), {4, 8, length, 64}, {length * 1536, 192, 1536, 1});
  };
  EXPECT_FALSE(overlaps(part(0), part(1)));
  EXPECT_FALSE(overlaps(part(2), part(0)));
  EXPECT_FALSE(overlaps_itself(part(0)));
  EXPECT_TRUE(overlaps(part(0), part(3)));
}

TEST(Overlap, EachFunctionRefusesAResultOnAnInputAndWritesNothing) {
  Arrays arrays;
  const auto ones = [&](const Dims& shape) { return arrays.filled(DType::float32, shape, {1}); };
  const MutableTensorView x = ones({2, 2, 32});
  const MutableTensorView y = ones({2, 2, 32});
  const MutableTensorView square = ones({2, 2, 2});
  const Upstream upstream{.output = y, .statistics = square, .output_gradient = ones({2, 2, 32})};
  const Sequences one{arrays.filled(DType::int32, {2}, {0, 2})};
  const MutableTensorView blocks{x.data, DType::q8_0, x.shape, quantized_strides(DType::q8_0, x.shape)};
  const MutableTensorView in_x{x.data, x.dtype, {2}, {40}};
  const MutableTensorView free = ones({2, 2, 32});
  const std::vector<std::pair<const char*, std::function<void()>>> calls{
      {"output overlaps v", [&] { attention(y, y, x, {.output = x}); }},
      {"statistics overlaps bias", [&] { attention(x, x, x, {.output = y, .statistics = square}, {.bias = square}); }},
      {"output overlaps bias", [&] { attention_weights(x, x, {.output = square}, {.bias = square}); }},
      {"the gradient of q overlaps output", [&] { attention_backward(x, x, x, upstream, {.q = y}); }},
      {"the gradient of v overlaps the gradient of k",
       [&] { attention_backward(x, x, x, upstream, {.k = free, .v = free}); }},
      {"output overlaps q", [&] { varlen_attention(x, y, y, one, {.output = x}); }},
      {"the gradient of k overlaps q", [&] { varlen_attention_backward(x, x, x, one, upstream, {.k = x}); }},
      {"entropy overlaps k", [&] { head_stats(y, x, {.entropy = in_x}); }},
      {"blocks overlaps numbers", [&] { quantize(x, blocks); }},
      {"numbers overlaps blocks", [&] { dequantize(blocks, x); }},
      {"overlap itself", [&] { attention(x, x, x, {.output = {y.data, y.dtype, y.shape, {16, 32, 1}}}); }},
  };
  for (const auto& [message, call] : calls) EXPECT_PRED_FORMAT2(IsSubstring, message, error_of(call));
  for (const auto& view : {x, y, free}) EXPECT_EQ(values_of(view), Values(128, 1));
}

}  // namespace
}  // namespace headwise::test
