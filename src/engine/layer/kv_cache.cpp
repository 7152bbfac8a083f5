#include "engine/layer/kv_cache.h"

#include <string_view>

#include "engine/core/dropout.h"
#include "engine/core/fail.h"
#include "engine/core/formats.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"

namespace headwise {
namespace {

/// The first `length` tokens of `stored`, in a new tensor with room for `capacity`.
Tensor with_capacity(const Tensor& stored, Index length, Index capacity, Team& team) {
  Dims shape = stored.view().shape;
  shape[-2] = capacity;
  Tensor moved(stored.view().dtype, shape);
  cpu::copy_to(sliced(moved.view(), -2, {0, length}), sliced(stored.view(), -2, {0, length}), team);
  return moved;
}

/// The first `length` tokens of the chosen batch entries, in a new tensor of the same capacity.
Tensor reordered(const Tensor& stored, Index length, std::span<const Index> entries, Team& team) {
  Dims shape = stored.view().shape;
  shape[0] = std::ssize(entries);
  Tensor result(stored.view().dtype, shape);
  const auto entry = [&](const Tensor& all, Index index) {
    return sliced(sliced(all.view(), -2, {0, length}), 0, {index, index + 1});
  };
  for (Index index = 0; index < shape[0]; ++index)
    cpu::copy_to(entry(result, index), entry(stored, entries[index]), team);
  return result;
}

}  // namespace

KVCache::KVCache() : state_(std::make_unique<State>()) {}

KVCache::KVCache(DType kind) : KVCache() {
  if (find_format(kind) == nullptr) fail_unknown_format(kind);
  state_->kind = kind;
}

KVCache::KVCache(const KVCache& other) : KVCache() {
  State& source = *other.state_;
  const std::scoped_lock lock(source);
  state_->kind = source.kind;
  state_->reserved = source.reserved;
  if (source.length == 0) return;
  const Context context;
  Team team(context);
  state_->keys = with_capacity(source.keys, source.length, source.keys.view().shape[-2], team);
  state_->values = with_capacity(source.values, source.length, source.values.view().shape[-2], team);
  state_->length = source.length.load();
  state_->owner = source.owner;
  state_->context = source.context;
}

KVCache& KVCache::operator=(const KVCache& other) {
  if (this != &other) *this = KVCache(other);
  return *this;
}

KVCache::KVCache(KVCache&&) noexcept = default;
KVCache& KVCache::operator=(KVCache&&) noexcept = default;
KVCache::~KVCache() = default;

std::int64_t KVCache::length() const { return state_->length; }

void KVCache::truncate(std::int64_t length) {
  const std::scoped_lock lock(*state_);
  if (length < 0 || length > state_->length) {
    fail("length is ", length, "; expected 0 to ", state_->length.load(), ", the tokens in the cache");
  }
  state_->length = length;
}

std::optional<DType> KVCache::kind() const { return state_->kind; }

void KVCache::reserve(std::int64_t tokens) {
  State& state = *state_;
  const std::scoped_lock lock(state);
  if (tokens < 0 || tokens > max_length) fail("tokens is ", tokens, "; expected 0 to ", max_length);
  const Context context;
  Team team(context);
  for (Tensor* stored : {&state.keys, &state.values}) {
    if (state.length > 0 && stored->view().shape[-2] < tokens) {
      *stored = with_capacity(*stored, state.length, tokens, team);
    }
  }
  state.reserved = tokens;
}

void KVCache::reorder(std::span<const std::int64_t> entries, const Context& context) {
  State& state = *state_;
  const std::scoped_lock lock(state);
  if (state.length == 0) return;
  const Dims batch = leading(state.keys.view().shape, 3);
  if (batch.rank() == 0) fail("the cache was filled without a batch, so it has no entries to reorder");
  bool moves = std::ssize(entries) != batch[0];
  for (Index index = 0; index < std::ssize(entries); ++index) {
    if (entries[index] < 0 || entries[index] >= batch[0]) {
      fail("entries holds ", entries[index], "; expected the index of one of the cache's ", batch[0], " entries");
    }
    moves |= entries[index] != index;
  }
  if (!moves) return;
  Team team(context);
  Tensor keys = reordered(state.keys, state.length, entries, team);
  Tensor values = reordered(state.values, state.length, entries, team);
  if (state.context) {
    Fingerprints picked;
    for (const Index entry : entries) picked.push_back((*state.context)[entry]);
    state.context = std::move(picked);
  }
  state.keys = std::move(keys);
  state.values = std::move(values);
}

void KVCache::State::make_room(DType type, const Dims& key_shape, const Dims& value_shape, Team& team) {
  if (kind && (key_shape[-1] % block_size != 0 || value_shape[-1] % block_size != 0)) {
    fail("cache is ", *kind, ", but the layer has key_dim ", key_shape[-1], " and value_dim ", value_shape[-1],
         "; expected multiples of ", block_size);
  }
  const auto grow = [&](Tensor& stored, Dims shape) {
    if (length > 0 && stored.view().shape[-2] >= shape[-2]) return;
    // Growing by half keeps the copying linear in the final length.
    shape[-2] = shape[-2] <= reserved ? reserved : shape[-2] + shape[-2] / 2 + 16;
    stored = length > 0 ? with_capacity(stored, length, shape[-2], team) : Tensor(kind.value_or(type), shape);
  };
  grow(keys, key_shape);
  grow(values, value_shape);
}

void KVCache::State::lock() {
  if (in_use.exchange(true)) fail("cache is in use by another call");
}

Fingerprints fingerprints(const TensorView& tokens, Team& team) {
  const Tensor copy(tokens.dtype, tokens.shape);
  cpu::copy_to(copy.view(), tokens, team);
  const int first_inner = tokens.shape.rank() > 2 ? 1 : 0;
  Fingerprints hashes(first_inner == 1 ? tokens.shape[0] : 1);
  const char* entry = reinterpret_cast<const char*>(copy.data());
  for (std::uint64_t& hash : hashes) {
    const std::size_t bytes = static_cast<std::size_t>(copy.bytes()) / hashes.size();
    hash = std::hash<std::string_view>{}({std::exchange(entry, entry + bytes), bytes});
    for (int axis = first_inner; axis < tokens.shape.rank(); ++axis) {
      hash = mix_bits(hash + static_cast<std::uint64_t>(tokens.shape[axis]));
    }
  }
  return hashes;
}

}  // namespace headwise
