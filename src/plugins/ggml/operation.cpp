#include "operation.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

namespace headwise::ggml {
namespace {

using Index = std::int64_t;

/// The axes of q, k, v, the mask and the output. ggml numbers them backwards.
enum Axis : std::uint8_t { sequences, heads, rows, columns };

constexpr Index max_head_size = 1024;
constexpr std::uint16_t hidden = 0xfc00;  // −∞

float widened(std::uint16_t float16) {
  const int exponent = static_cast<int>(float16 >> 10U & 31U);
  const auto fraction = static_cast<float>(float16 & 1023U);
  float size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return float16 >> 15U == 0 ? size : -size;
}

const Type* type_of(const Tensor& tensor) {
  const Type* found = std::ranges::find(types, static_cast<int>(tensor.type), &Type::theirs);
  return found == std::end(types) ? nullptr : found;
}

struct View {
  char* data = nullptr;
  const Type* type = types;
  std::array<Index, 4> shape{}, strides{};

  View() = default;
  explicit View(const Tensor& tensor) : data(static_cast<char*>(tensor.data)), type(type_of(tensor)) {
    for (int axis = 0; axis < 4; ++axis) {
      shape[axis] = tensor.ne[3 - axis];
      strides[axis] = axis == columns ? 1 : static_cast<Index>(tensor.nb[3 - axis]) / type->unit;
    }
  }

  /// Of an axis that stands for one of `whole` entries, the part that stands for `count` of them from `first` on.
  void narrow(Axis axis, Index first, Index count, Index whole) {
    if (data == nullptr) return;
    const Index share = whole / shape[axis];
    data += first / share * strides[axis] * type->unit;
    shape[axis] = std::max<Index>(count / share, 1);
  }

  template <class T>
  [[nodiscard]] T* row(Index sequence, Index head, Index index) const {
    const Index offset = sequence % shape[sequences] * strides[sequences] + head % shape[heads] * strides[heads];
    return reinterpret_cast<T*>(data) + offset + index * strides[rows];
  }

  [[nodiscard]] headwise_tensor tensor() const {
    return {sizeof(headwise_tensor), data, type->ours, 4, shape.data(), strides.data()};
  }
};

/// An operation, or a part of one.
struct Attention {
  View q, k, v, mask, output;
  float* sinks = nullptr;
  /// [sequences, keys], none negative. Null where the keys are the rows of k in order.
  std::int32_t* key_rows = nullptr;
  Index keys = 0;
  double scale = 1, softcap = 0;

  [[nodiscard]] Attention part(Axis axis, Index first, Index count) const {
    Attention part = *this;
    for (View* view : {&part.q, &part.mask, &part.output}) view->narrow(axis, first, count, q.shape[axis]);
    if (axis == rows) return part;
    for (View* view : {&part.k, &part.v}) view->narrow(axis, first, count, q.shape[axis]);
    if (axis == heads && sinks != nullptr) part.sinks += first;
    if (axis == sequences && key_rows != nullptr) part.key_rows += first * keys;
    return part;
  }

  [[nodiscard]] headwise_status run(const headwise_context& context) const {
    const headwise_tensor tensors[] = {q.tensor(), k.tensor(), v.tensor(), mask.tensor(), output.tensor()};
    const headwise_tensor logits{sizeof logits, sinks, HEADWISE_FLOAT32, 1, &q.shape[heads], nullptr};
    const Index lists_shape[] = {q.shape[sequences], keys};
    const headwise_tensor lists{sizeof lists, key_rows, HEADWISE_INT32, 2, lists_shape, nullptr};
    headwise_call call{};
    call.size = sizeof call;
    call.q = &tensors[0];
    call.k = &tensors[1];
    call.v = &tensors[2];
    call.bias = mask.data != nullptr ? &tensors[3] : nullptr;
    call.sinks = sinks != nullptr ? &logits : nullptr;
    call.key_rows = key_rows != nullptr ? &lists : nullptr;
    call.scale = &scale;
    call.softcap = softcap;
    const headwise_outputs outputs{sizeof outputs, &tensors[4], nullptr, nullptr};
    return headwise_forward(&call, &outputs, &context);
  }
};

/// Points each key that `is_skipped` at the row of one that is not, so that whatever it held is never read.
template <class IsSkipped>
void redirect(std::int32_t* key_rows, Index keys, const IsSkipped& is_skipped) {
  Index first = 0;
  while (first < keys && is_skipped(first)) ++first;
  const std::int32_t harmless = first < keys ? key_rows[first] : 0;
  for (Index key = 0; key < keys; ++key) key_rows[key] = is_skipped(key) ? harmless : key_rows[key];
}

/// ggml's ALiBi slope.
float slope_of(Index head, Index head_count, float alibi_bias) {
  const auto power = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(head_count)));
  const float base = std::exp2(-(head < power ? alibi_bias : alibi_bias / 2) / static_cast<float>(power));
  return std::pow(base, static_cast<float>(head < power ? head + 1 : 2 * (head - power) + 1));
}

/// Multiplies a mask by its heads' slopes, on the host's threads.
struct SlopedMask {
  const View& mask;
  const View& result;
  const float* slopes;
  std::atomic<Index> next = 0;

  static void work(void* argument) {
    static const float* const wide = [] {
      static float all[1U << 16U];
      for (std::size_t bits = 0; bits < std::size(all); ++bits) all[bits] = widened(bits);
      return all;
    }();
    auto& job = *static_cast<SlopedMask*>(argument);
    const auto [sequence_count, head_count, row_count, keys] = job.result.shape;
    for (Index task = 0; (task = job.next++) < sequence_count * head_count * row_count;) {
      const Index sequence = task / row_count / head_count;
      const Index head = task / row_count % head_count;
      const auto* given = job.mask.row<const std::uint16_t>(sequence, head, task % row_count);
      auto* sloped = job.result.row<float>(sequence, head, task % row_count);
      const float slope = job.slopes[head];
      for (Index key = 0; key < keys; ++key) sloped[key] = wide[given[key]] * slope;
    }
  }
};

/// `slopes` is null without ALiBi. With it, the mask holds distances as float16 has rounded them, so the engine's own
/// ALiBi would differ. A few key heads at a time get a bias of their own.
headwise_status run(const Attention& whole, const float* slopes, const headwise_context& context) {
  if (slopes == nullptr) return whole.run(context);
  constexpr Index max_numbers = 1 << 20;
  const Index head_count = whole.q.shape[heads];
  const Index group = head_count / whole.k.shape[heads];
  const Index per_head = whole.mask.shape[sequences] * whole.mask.shape[rows] * whole.keys;
  const Index step = std::min(std::max<Index>(max_numbers / (group * per_head), 1) * group, head_count);
  const std::unique_ptr<float[]> numbers(new float[step * per_head]);
  for (Index first = 0; first < head_count; first += step) {
    Attention part = whole.part(heads, first, std::min(step, head_count - first));
    const View given = part.mask;
    View& bias = part.mask;
    bias.data = reinterpret_cast<char*>(numbers.get());
    bias.type = types;
    bias.shape[heads] = part.q.shape[heads];
    for (int axis = rows; axis >= 0; --axis) bias.strides[axis] = bias.strides[axis + 1] * bias.shape[axis + 1];
    SlopedMask job{given, bias, slopes + first};
    if (context.run != nullptr) {
      context.run(context.user, static_cast<std::int32_t>(context.threads), SlopedMask::work, &job);
    } else {
      SlopedMask::work(&job);
    }
    if (const headwise_status status = part.run(context)) return status;
  }
  return HEADWISE_OK;
}

bool has_nan(const float* numbers, Index count) {
  int found = 0;
  for (Index index = 0; index < count; ++index) found |= static_cast<int>(std::isnan(numbers[index]));
  return found != 0;
}

/// ggml skips a hidden key, where the engine weighs its value by 0. So a NaN or an infinity in another sequence's cell
/// would spread. A row with a NaN is done again without the hidden cells.
headwise_status recompute_nan_rows(const Attention& whole, const float* slopes, const headwise_context& context) {
  const auto [sequence_count, head_count, row_count, size] = whole.output.shape;
  const Index count = sequence_count * head_count * row_count;
  if (!has_nan(whole.output.row<float>(0, 0, 0), count * size)) return HEADWISE_OK;
  std::vector<std::int32_t> key_rows(whole.keys);
  for (Index index = 0; index < count; ++index) {
    const Index head = index / row_count % head_count;
    Attention one =
        whole.part(sequences, index / row_count / head_count, 1).part(heads, head, 1).part(rows, index % row_count, 1);
    if (!has_nan(one.output.row<float>(0, 0, 0), size)) continue;
    for (std::int32_t key = 0; key < one.keys; ++key) key_rows[key] = one.key_rows != nullptr ? one.key_rows[key] : key;
    one.key_rows = key_rows.data();
    const auto* mask = one.mask.row<const std::uint16_t>(0, 0, 0);
    redirect(one.key_rows, one.keys, [&](Index key) { return mask[key] == hidden; });
    if (const headwise_status status = run(one, slopes != nullptr ? slopes + head : nullptr, context)) return status;
  }
  return HEADWISE_OK;
}

/// Whether each row's numbers are adjacent, and the other strides are whole elements.
bool has_whole_rows(const Tensor& tensor) {
  const Type& type = *type_of(tensor);
  return tensor.nb[0] == type.step &&
         std::all_of(tensor.nb + 1, tensor.nb + 4, [&](std::size_t bytes) { return bytes % type.unit == 0; });
}

bool broadcasts(Index size, Index whole) { return size == 1 || size == whole; }

bool is_dense(const Tensor* tensor, int type) {
  if (tensor == nullptr) return true;
  std::size_t bytes = 4;
  for (int axis = 0; axis < 4; bytes *= tensor->ne[axis++]) {
    if (tensor->ne[axis] > 1 && tensor->nb[axis] != bytes) return false;
  }
  return tensor->type == type;
}

/// ggml's own functions build no others, but a fork's may.
bool has_usual_shapes(const Tensor& operation) {
  const Tensor& q = *operation.src[q_source];
  const Tensor& k = *operation.src[k_source];
  const Tensor* mask = operation.src[mask_source];
  const Tensor* sinks = operation.src[sinks_source];
  const Tensor* lists = operation.src[rows_source];
  const Index result[] = {operation.src[v_source]->ne[0], q.ne[2], q.ne[1], q.ne[3]};
  const Index keys = lists != nullptr ? lists->ne[0] : k.ne[1];
  return std::ranges::equal(operation.ne, result) && is_dense(&operation, type::f32) && q.ne[0] == k.ne[0] &&
         k.ne[2] > 0 && q.ne[2] % k.ne[2] == 0 &&
         (mask == nullptr || (mask->ne[0] >= keys && mask->ne[1] >= q.ne[1] && has_whole_rows(*mask))) &&
         is_dense(sinks, type::f32) && (sinks == nullptr || sinks->ne[0] == q.ne[2]) && is_dense(lists, type::i32) &&
         (lists == nullptr || (lists->ne[1] == q.ne[3] && mask != nullptr));
}

}  // namespace

float parameter(const Tensor& operation, Parameter which) { return std::bit_cast<float>(operation.op_params[which]); }

const char* unsupported_reason(const Tensor& operation) {
  const auto is_set = [](const auto& entry) { return static_cast<bool>(entry); };
  if (std::any_of(operation.src + source_count, std::end(operation.src), is_set) ||
      std::any_of(operation.op_params + parameter_count, std::end(operation.op_params), is_set)) {
    return unknown_input;
  }
  const Tensor& q = *operation.src[q_source];
  const Tensor& k = *operation.src[k_source];
  const Tensor& v = *operation.src[v_source];
  const Tensor* mask = operation.src[mask_source];
  if (type_of(k) == nullptr || type_of(v) == nullptr)
    return "a cache that is not f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl";
  if (q.type != type::f32 || operation.type != type::f32) return "queries or results that are not f32";
  if (mask != nullptr && mask->type != type::f16) return "a mask that is not f16";
  if (std::max(k.ne[0], v.ne[0]) > max_head_size) return "a head size over 1,024";
  if (!has_whole_rows(q) || !has_whole_rows(k) || !has_whole_rows(v)) return "rows that are not contiguous";
  if (k.ne[1] == 0 || k.ne[1] != v.ne[1] || k.ne[2] != v.ne[2])
    return "no keys, or keys and values that differ in count";
  if (!broadcasts(k.ne[3], q.ne[3]) || !broadcasts(v.ne[3], q.ne[3])) return "a cache that some sequences share";
  if (mask != nullptr && (!broadcasts(mask->ne[2], q.ne[2]) || !broadcasts(mask->ne[3], q.ne[3]))) {
    return "a mask that some heads or sequences share, and not all";
  }
  if (!has_usual_shapes(operation)) return "shapes that Headwise does not know";
  const float cap = std::abs(parameter(operation, softcap));
  const bool is_cap_usable = cap == 0 || (cap > 1e-30F && cap < 1e30F);
  if (!std::isfinite(parameter(operation, scale)) || !is_cap_usable) return "a scale or a soft cap out of range";
  return nullptr;
}

headwise_status attend(const Tensor& operation, const headwise_context& context) {
  if (std::ranges::find(operation.ne, 0) != std::end(operation.ne)) return HEADWISE_OK;
  Attention whole;
  whole.q = View(*operation.src[q_source]);
  whole.k = View(*operation.src[k_source]);
  whole.v = View(*operation.src[v_source]);
  whole.output = View(operation);
  std::swap(whole.output.shape[heads], whole.output.shape[rows]);
  std::swap(whole.output.strides[heads], whole.output.strides[rows]);
  whole.keys = whole.k.shape[rows];
  whole.scale = parameter(operation, scale);
  whole.softcap = std::abs(parameter(operation, softcap));
  if (const Tensor* sinks = operation.src[sinks_source]) whole.sinks = static_cast<float*>(sinks->data);

  std::vector<std::int32_t> key_rows;
  if (const Tensor* lists = operation.src[rows_source]) {
    whole.keys = lists->ne[0];
    const auto* given = static_cast<const std::int32_t*>(lists->data);
    key_rows.assign(given, given + whole.keys * lists->ne[1]);
    whole.key_rows = key_rows.data();
    for (Index sequence = 0; sequence < lists->ne[1]; ++sequence) {
      std::int32_t* list = whole.key_rows + sequence * whole.keys;
      redirect(list, whole.keys, [&](Index key) { return list[key] < 0; });  // Padding, which the mask hides.
    }
  }
  if (operation.src[mask_source] == nullptr) return whole.run(context);

  whole.mask = View(*operation.src[mask_source]);
  whole.mask.shape[rows] = whole.q.shape[rows];  // It may be padded.
  whole.mask.shape[columns] = whole.keys;
  std::vector<float> slopes;
  for (Index head = 0; parameter(operation, max_bias) > 0 && head < whole.q.shape[heads]; ++head) {
    slopes.push_back(slope_of(head, whole.q.shape[heads], parameter(operation, max_bias)));
  }
  const float* alibi = slopes.empty() ? nullptr : slopes.data();
  if (const headwise_status status = run(whole, alibi, context)) return status;
  return recompute_nan_rows(whole, alibi, context);
}

}  // namespace headwise::ggml
