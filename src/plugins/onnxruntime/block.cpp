#include "block.h"

#include <cmath>
#include <limits>
#include <new>
#include <type_traits>

namespace headwise::ort {
namespace {

/// The axes from `first` up to `end`.
template <class T>
headwise_tensor tensor_of(const View<T>& view, int first, int end = HEADWISE_MAX_RANK) {
  using Element = std::remove_const_t<T>;
  const auto type = std::is_same_v<Element, Half> ? HEADWISE_FLOAT16 : HEADWISE_FLOAT32;
  return {sizeof(headwise_tensor), const_cast<Element*>(view.data), type, end - first, &view.shape[first],
          &view.strides[first]};
}

template <class Key>
void call_engine(const Block& block, const View<const float>& bias, const Band& band, const View<float>& lse) {
  const auto k = block.k.as<const Key>();
  const auto v = block.v.as<const Key>();
  int first = 0;
  while (first < heads_axis && block.q.shape[first] == 1) ++first;
  const headwise_tensor tensors[] = {tensor_of(block.q, first),
                                     tensor_of(k, first),
                                     tensor_of(v, first),
                                     tensor_of(bias, first),
                                     tensor_of(block.sinks, first, rows_axis),
                                     tensor_of(block.output, first),
                                     tensor_of(lse, first, columns_axis)};
  headwise_call call{};
  call.size = sizeof call;
  call.q = &tensors[0];
  call.k = &tensors[1];
  call.v = &tensors[2];
  call.bias = bias && (bias.count() != 1 || *bias.data != 0) ? &tensors[3] : nullptr;
  call.sinks = block.sinks ? &tensors[4] : nullptr;
  call.scale = &block.scale;
  call.softcap = block.softcap;
  const Index offset = band.last.value_or(band.first.value_or(0));
  const Index left = offset - band.first.value_or(0);
  call.offset = &offset;
  call.causal = band.last ? 1 : 0;
  call.window_left = band.first ? &left : nullptr;
  const headwise_outputs outputs{sizeof outputs, &tensors[5], lse ? &tensors[6] : nullptr, nullptr};
  const headwise_status status = headwise_forward(&call, &outputs, block.context);
  if (status == HEADWISE_OUT_OF_MEMORY) throw std::bad_alloc();
  require(status == HEADWISE_OK, headwise_error_message());
}

/// The engine takes heads of 1 to 1,024 numbers. With other q and k it gets their scores as its bias, and it gets a
/// wider v in parts.
void attend_any_size(Block block, View<const float> bias, const Band& band, const View<float>& lse) {
  const Index size = block.q.shape[columns_axis];
  std::vector<float> scores;
  if (size == block.k.shape[columns_axis] && (size == 0 || size > max_head_size)) {
    require(!block.has_half_keys, "float16 keys have a head size of 0, or over 1,024");
    scores = scores_of(block, bias);
    bias = {.data = scores.data(), .rank = block.q.rank, .shape = block.q.shape};
    bias.shape[columns_axis] = block.keys();
    bias.make_contiguous();
    static constexpr float zero = 0;
    block.q.data = &zero;
    block.k.data = reinterpret_cast<const std::byte*>(&zero);
    block.q.shape[columns_axis] = block.k.shape[columns_axis] = 1;
    block.q.strides = block.k.strides = {};
    block.softcap = 0;
  }
  const Index width = block.v.shape[columns_axis];
  for (Index first = 0; first < width; first += max_head_size) {
    Block part = block;
    part.v.narrow(columns_axis, first, std::min(max_head_size, width - first), width);
    part.output.narrow(columns_axis, first, std::min(max_head_size, width - first), width);
    (block.has_half_keys ? call_engine<Half> : call_engine<float>)(part, bias, band, lse);
  }
}

}  // namespace

Block Block::part(int axis, Index first, Index count) const {
  Block part = *this;
  const auto narrow = [&](auto&... views) { (views.narrow(axis, first, count, q.shape[axis]), ...); };
  narrow(part.q, part.output, part.sinks);
  for (Threshold& threshold : part.thresholds) narrow(threshold.positions, threshold.bounds);
  for (View<const float>& table : part.tables) narrow(table);
  if (axis != rows_axis) narrow(part.k, part.v);
  return part;
}

// The engine gives zeros for a row that sees no key, and NaN for a NaN among its scores. ONNX's Softmax gives NaN for
// both, and a guard after it zeros. Such rows are rare, so the log-sum-exp that tells them apart is not asked at first.
void Block::attend(const View<const float>& bias, const std::optional<Band>& band) const {
  attend_any_size(*this, bias, band.value_or(Band{}), {});
  const bool may_be_blind = bias && !band && !is_zero_if_hidden;
  bool is_in_doubt = false;
  if (is_guarded || may_be_blind) {
    output.for_each_row([&](const float* row) { is_in_doubt |= is_guarded ? std::isnan(*row) : *row == 0; });
  }
  if (!is_in_doubt) return;
  View<float> lse = output;
  lse.shape[columns_axis] = 1;
  lse.make_contiguous();
  std::vector<float> sums(lse.count());
  lse.data = sums.data();
  attend_any_size(*this, bias, band.value_or(Band{}), lse);
  const float* sum = sums.data();
  const float filling = is_guarded ? 0 : std::numeric_limits<float>::quiet_NaN();
  output.for_each_row([&](float* row) {
    if (std::isfinite(*sum++)) return;
    for (Index column = 0; column < output.shape[columns_axis]; ++column)
      row[column * output.strides[columns_axis]] = filling;
  });
}

}  // namespace headwise::ort
