#include <chrono>
#include <cmath>

#include "operators.h"
#include "packing.h"

namespace headwise::ort {
namespace {

enum Input : std::uint8_t { scale_input = 3, softcap_input, sinks_input, key_count_input, first_table };
constexpr int table_inputs = 4, kept_input = first_table + table_inputs + 4;

/// Axis i of the result is `axes[i]` of the view, or has the size 1 if that is -1. With no axes, it is the view.
template <class T>
View<T> arranged(const View<T>& view, const std::vector<Index>& axes) {
  require(view.rank >= 2, "q, k or v has fewer than two axes");
  if (axes.empty()) return view;
  require(axes.size() >= 2 && axes.size() <= full_rank, "a list of axes has fewer than 2 entries, or more than 8");
  View<T> result{.data = view.data, .rank = static_cast<int>(axes.size())};
  for (Index axis = 0; axis < view.rank; ++axis) {
    require(std::ranges::count(axes, axis) == 1, "a list of axes does not name each of its tensor's once");
    const Index place = std::ranges::find(axes, axis) - axes.end() + full_rank;
    result.shape[place] = view.shape[full_rank - view.rank + axis];
    result.strides[place] = view.strides[full_rank - view.rank + axis];
  }
  return result;
}

/// Gives q the scores' whole shape, and its rank.
template <class T>
void broadcast_with(View<const float>& q, const View<T>& other, int axes, Index keys) {
  q.rank = std::max(q.rank, other.rank);
  for (int axis = 0; axis < axes; ++axis) {
    if (q.shape[axis] == 1) q.shape[axis] = other.shape[axis];
    require(other.shape[axis] == 1 || other.shape[axis] == q.shape[axis], "the inputs' shapes do not broadcast");
  }
  require(axes < columns_axis || other.shape[columns_axis] == 1 || other.shape[columns_axis] == keys,
          "a mask or a bias has another length than the keys");
}

/// Its inputs begin at `first`.
void read_mask(const Run& run, int first, Block& block) {
  const int first_threshold = first + table_inputs;
  for (int index = 0; index < 2; ++index) {
    auto& [positions, bounds] = block.thresholds[index];
    positions = run.input<Index>(first_threshold + 2 * index);
    bounds = run.input<Index>(first_threshold + 2 * index + 1);
    if (!positions && !bounds) continue;
    require(positions && bounds && block.threshold_count++ == index, "a threshold is incomplete");
    broadcast_with(block.q, positions, columns_axis, block.keys());
    broadcast_with(block.q, bounds, columns_axis, block.keys());
  }
  for (int index = 0; index < 1 << block.threshold_count; ++index) {
    block.tables[index] = run.input<float>(first + index);
    require(block.tables[index] || block.threshold_count == 0, "a threshold lacks one of its tables");
    broadcast_with(block.q, block.tables[index], columns_axis, block.keys());
  }
}

/// `own` is q's shape.
View<float> make_output(const Run& run, const Block& block, std::array<Index, full_rank> own,
                        const std::vector<Index>& axes) {
  own[columns_axis] = block.v.shape[columns_axis];
  const std::span<const Index> shape = std::span(own).last(block.q.rank);
  if (axes.empty()) return run.output(shape);
  require(axes.size() == shape.size(), "output_axes has another length than the output's rank");
  std::vector<Index> stored(axes.size());
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    require(axes[axis] >= 0 && axes[axis] < block.q.rank, "output_axes names an axis that the output lacks");
    stored[axes[axis]] = shape[axis];
  }
  return arranged(run.output(stored), axes);
}

/// Gives q, k and v the shape of the padded batch, which the mask has. Returns the number of tokens.
Index pad_shapes(Block& block, const View<const Index>& kept) {
  require(kept.rank == 2, "the kept tokens are not [batch, length]");
  const Index tokens = kept.count() - std::count(kept.data, kept.data + kept.count(), 0);
  const auto pad = [&](auto& view) {
    require(view.rank == 4 && view.shape[batch_axis] == 1 && view.shape[rows_axis] == tokens,
            "q, k or v is not [1, heads, kept tokens, size]");
    view = with_padded_shape(view, kept);
  };
  pad(block.q);
  pad(block.k);
  pad(block.v);
  return tokens;
}

void require_padded_shape(const Block& block, const View<const Index>& kept) {
  const Index length = kept.shape[columns_axis];
  require(block.q.rank == 4 && block.q.shape[batch_axis] == kept.shape[rows_axis] && block.queries() == length &&
              block.keys() == length,
          "the mask or the keys have another shape than the padded batch");
}

/// `packed` is the number of tokens, if the padding was left out.
CallRecord record_of(const Block& block, std::optional<Index> packed, std::chrono::duration<double> time) {
  const Index heads = block.q.shape[heads_axis];
  const Index batch = block.output.count() / (heads * block.queries() * block.output.shape[columns_axis]);
  return {batch,
          heads,
          block.k.shape[heads_axis],
          block.queries(),
          block.keys(),
          block.q.shape[columns_axis],
          packed.value_or(batch * block.keys()),
          packed ? 0 : count_padding(block),
          time.count()};
}

}  // namespace

template <class Key>
Attention<Key>::Attention(Api api, const KernelInfo* node)
    : q_axes_(integers_of(api, node, "q_axes")),
      k_axes_(integers_of(api, node, "k_axes")),
      v_axes_(integers_of(api, node, "v_axes")),
      output_axes_(integers_of(api, node, "output_axes")),
      heads_(integers_of(api, node, "heads")),
      guarded_(integers_of(api, node, "guarded")),
      zero_if_hidden_(integers_of(api, node, "zero_if_hidden")),
      hiding_(integers_of(api, node, "hiding")) {
  require(heads_.empty() || heads_[0] > 0, "heads is not positive");
  require(hiding_.empty() || hiding_[0] < 0, "hiding is not negative");
}

template <class Key>
void Attention<Key>::compute(Run& run) const {
  const auto start = std::chrono::steady_clock::now();
  const headwise_context threads = run.threads();
  Block block;
  block.context = &threads;
  block.q = arranged(run.input<float>(0), q_axes_);
  block.k = arranged(run.input<Key>(1), k_axes_).template as<const std::byte>();
  block.v = arranged(run.input<Key>(2), v_axes_).template as<const std::byte>();
  block.has_half_keys = std::is_same_v<Key, Half>;
  block.scale = run.scalar(scale_input, 1.0F);
  block.softcap = std::abs(run.scalar(softcap_input, 0.0F));
  block.is_guarded = !guarded_.empty() && guarded_[0] != 0;
  block.is_zero_if_hidden = !zero_if_hidden_.empty() && zero_if_hidden_[0] != 0;
  if (!hiding_.empty()) block.hiding = static_cast<float>(hiding_[0]);
  const auto kept = run.input<Index>(kept_input);
  const std::optional<Index> packed = kept ? std::optional(pad_shapes(block, kept)) : std::nullopt;

  Index& values = block.v.shape[rows_axis];
  Index& keys = block.k.shape[rows_axis];
  require(keys == values || keys == 1, "k and v differ in length");
  const Index used = run.scalar(key_count_input, values);
  require(used >= 0 && used <= values, "the key count is past the length of k");
  keys = values = used;

  Index& heads = block.q.shape[heads_axis];
  if (heads == 1) heads = heads_.empty() ? std::max(block.k.shape[heads_axis], block.v.shape[heads_axis]) : heads_[0];
  for (const View<const std::byte>& shared : {block.k, block.v}) {
    broadcast_with(block.q, shared, heads_axis, keys);
    const Index own = shared.shape[heads_axis];
    require(own == heads || (own > 0 && heads % own == 0), "the heads of k or v do not divide those of q");
  }
  read_mask(run, first_table, block);
  if (const View<const float> sinks = run.input<float>(sinks_input)) {
    require(sinks.rank <= 1, "sinks is not a list");
    block.sinks = sinks;
    std::swap(block.sinks.shape[heads_axis], block.sinks.shape[columns_axis]);
    std::swap(block.sinks.strides[heads_axis], block.sinks.strides[columns_axis]);
    broadcast_with(block.q, block.sinks, columns_axis, keys);
  }
  auto shape = block.q.shape;
  if (packed) {
    require_padded_shape(block, kept);
    shape[batch_axis] = 1;
    shape[rows_axis] = *packed;
  }
  block.output = make_output(run, block, shape, output_axes_);
  ++attention_calls;
  if (block.output.count() == 0) return;
  if (packed) {
    block.output = with_padded_shape(block.output, kept);
    attend_packed(block, kept);
  } else {
    attend_masked(block);
  }
  if (const auto observer = attention_observer.load()) {
    const CallRecord record = record_of(block, packed, std::chrono::steady_clock::now() - start);
    observer(&record);
  }
}

template class Attention<float>;
template class Attention<Half>;

void KeptTokens::compute(Run& run) const {
  const auto wanted = run.input<Index>(0);
  const auto sizes = run.input<Index>(1);
  require(sizes.count() == 2, "the batch's shape has not two sizes");
  const View<Index> kept = run.output<Index>({sizes.data, 2});
  const Index batch = kept.shape[rows_axis];
  const Index length = kept.shape[columns_axis];
  // A mask of another shape does not say which tokens are padding, and with no token at all there is nothing to run.
  if (wanted.shape != kept.shape || std::count(wanted.data, wanted.data + kept.count(), 0) == kept.count()) {
    std::fill_n(kept.data, kept.count(), 1);
    return;
  }
  std::transform(wanted.data, wanted.data + kept.count(), kept.data, [](Index entry) { return entry != 0 ? 1 : 0; });
  for (const Index position : positions_) {
    if (position < -length || position >= length) continue;
    for (Index number = 0; number < batch; ++number) kept.at(number, (position + length) % length) = 1;
  }
  Block block;
  block.q.rank = 4;
  block.q.shape[batch_axis] = batch;
  block.q.shape[rows_axis] = block.k.shape[rows_axis] = length;
  read_mask(run, 2, block);
  require_padded_shape(block, kept.as<const Index>());
  keep_visible_padding(block, kept);
}

}  // namespace headwise::ort
