#include "arrays.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numbers>
#include <numeric>

#include "engine/core/formats.h"
#include "engine/core/views.h"

namespace headwise::test {

double normal(Random& random) {
  const double radius = std::sqrt(-2 * std::log(1 - random.uniform()));
  return radius * std::cos(2 * std::numbers::pi * random.uniform());
}

MutableTensorView Arrays::filled(DType dtype, const Dims& shape, const Values& values) {
  const MutableTensorView view(memory_.emplace_back(element_count(shape) * size_of(dtype)).data(), dtype, shape,
                               contiguous_strides(shape));
  auto* const first = static_cast<std::byte*>(view.data);
  const Index bytes = element_count(shape) * size_of(dtype);
  Index done = 0;
  for (auto value = values.begin(); value != values.end() && done < bytes; ++value, done += size_of(dtype))
    write_number(first + done, dtype, *value);
  for (; done < bytes; done *= 2) std::memcpy(first + done, first, std::min(done, bytes - done));
  return view;
}

MutableTensorView Arrays::normal(DType dtype, const Dims& shape, Random& random, double deviation) {
  const MutableTensorView view = filled(dtype, shape, {0});
  fill(view, [&](Index) { return deviation * test::normal(random); });
  return view;
}

MutableTensorView Arrays::scrambled_blocks(DType kind, const Dims& shape, Random& random) {
  const Index row_bytes = bytes_of_blocks(kind, shape[-1]);
  const Index step = row_bytes + (random.below(4) == 0 ? 3 : 0);
  Dims strides = scrambled(DType::boolean, leading(shape, 1), random).strides;
  Index first = 0;
  Index bytes = row_bytes;
  for (int axis = 0; axis < strides.rank(); ++axis) {
    strides[axis] *= step;
    first += (shape[axis] - 1) * larger(-strides[axis], 0);
    bytes += (shape[axis] - 1) * std::abs(strides[axis]);
  }
  if (element_count(shape) == 0) first = bytes = 0;
  // A scale whose bits are all ones is NaN.
  return {memory_.emplace_back(bytes, std::byte{0xff}).data() + first, kind, shape, joined(strides, {1})};
}

MutableTensorView Arrays::scrambled(DType dtype, const Dims& shape, Random& random) {
  if (is_quantized(dtype)) return scrambled_blocks(dtype, shape, random);
  const Values gap{is_floating(dtype) ? not_a_number : 0};
  if (element_count(shape) == 0 || random.below(2) == 0) return filled(dtype, shape, gap);
  std::vector<int> order(shape.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  for (Index index = random.below(4) == 0 ? 0 : 1; index < shape.rank(); ++index) {
    std::swap(order[index], order[index + random.below(shape.rank() - index)]);
  }
  Dims strides = shape;
  Index step = random.below(6) == 0 ? 2 : 1;
  Index first = 0;
  Index last = 0;
  for (const int axis : order) {
    const bool reversed = random.below(10) == 0;
    strides[axis] = reversed ? -step : step;
    first += reversed ? (shape[axis] - 1) * step : 0;
    last += (shape[axis] - 1) * step;
    step = step * shape[axis] + (random.below(4) == 0 ? 3 : 0);
  }
  return {static_cast<std::byte*>(filled(dtype, {last + 1}, gap).data) + first * size_of(dtype), dtype, shape, strides};
}

void fill(const MutableTensorView& view, const std::function<double(Index)>& value) {
  if (is_quantized(view.dtype)) {
    Arrays arrays;
    const MutableTensorView numbers = arrays.filled(DType::float32, view.shape);
    fill(numbers, value);
    quantize(numbers, view);
    return;
  }
  const Index count = element_count(view.shape);
  for (Index index = 0; index < count; ++index) {
    write_number(slice_address(view, view.shape.rank(), index), view.dtype, value(index));
  }
}

Values values_of(const TensorView& view) {
  Values values(element_count(view.shape));
  for (Index index = 0; index < std::ssize(values); ++index) {
    if (is_quantized(view.dtype)) {
      const std::byte* row = slice_address(view, view.shape.rank() - 1, index / view.shape[-1]);
      values[index] = read_quantized(row, view.dtype, index % view.shape[-1]);
      continue;
    }
    values[index] = read_number(slice_address(view, view.shape.rank(), index), view.dtype);
  }
  return values;
}

void alter(const MutableTensorView& view, const std::function<double(double, Index, Index)>& change) {
  const Values old = values_of(view);
  const Index columns = view.shape[-1];
  fill(view, [&](Index index) { return change(old[index], index / columns % view.shape[-2], index % columns); });
}

double relative_error(const Values& actual, const Values& expected, double floor) {
  if (actual.size() != expected.size()) return infinity;
  double difference = 0;
  double size = 0;
  for (std::size_t index = 0; index < actual.size(); ++index) {
    if (std::isfinite(actual[index]) && std::isfinite(expected[index])) {
      difference += std::pow(actual[index] - expected[index], 2);
      size += std::pow(expected[index], 2);
    } else if (actual[index] != expected[index] && !(std::isnan(actual[index]) && std::isnan(expected[index]))) {
      return infinity;
    }
  }
  return std::sqrt(difference) / std::max(std::sqrt(size), floor);
}

double worst_row_error(const Values& actual, const Values& expected, Index columns) {
  double worst = 0;
  for (Index start = 0; start < std::ssize(expected); start += columns) {
    const auto row = [&](const Values& all) { return Values(all.begin() + start, all.begin() + start + columns); };
    worst = std::max(worst, relative_error(row(actual), row(expected), 1e-300));
  }
  return worst;
}

bool same_bits(const Values& first, const Values& second) {
  const auto bits = [](double value) { return std::bit_cast<std::uint64_t>(value); };
  return std::ranges::equal(first, second, {}, bits, bits);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace headwise::test
