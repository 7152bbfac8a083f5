// Exact attention on tensors shaped [..., heads, length, head size]. docs/contract.md defines every option.
// k and v may each have another floating type than q, or a quantized one.
// Results are written to the caller's memory. One that overlaps an input or another result is refused.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "headwise/context.h"
#include "headwise/tensor.h"

namespace headwise {

inline constexpr std::int64_t max_head_size = 1024;
inline constexpr std::int64_t max_length = 0x7fff'ffff;

/// Keeps the keys from position − left to position + right. An absent side is open.
struct Window {
  std::optional<std::int64_t> left = {};
  std::optional<std::int64_t> right = {};
};

struct Options {
  /// Boolean, true attends. Broadcast to [..., heads, queries, keys].
  std::optional<TensorView> mask = {};
  /// Added to the scores, and broadcast like the mask. −∞ hides a key.
  std::optional<TensorView> bias = {};
  bool causal = false;
  Window window = {};
  /// Query i stands at key position i + offset.
  std::optional<std::int64_t> offset = {};
  /// In place of `offset`: one for each batch entry.
  std::optional<TensorView> offsets = {};
  /// One for each batch entry. Keys and values past it are never read.
  std::optional<TensorView> key_lengths = {};
  /// [..., keys] integers that never decrease. A query sees only the segment at its own position.
  std::optional<TensorView> segments = {};
  /// 1/√(head size) if absent.
  std::optional<double> scale = {};
  /// A score becomes softcap·tanh(score/softcap), before the bias and the masks.
  std::optional<double> softcap = {};
  /// One slope for each head: adds −slope·|position − key|.
  std::optional<TensorView> alibi = {};
  /// One logit for each head, which joins the softmax's denominator only.
  std::optional<TensorView> sinks = {};
  double dropout = 0.0;
  /// Chooses the dropout pattern, and is required with dropout.
  std::optional<std::uint64_t> seed = {};
};

struct Outputs {
  /// [..., heads, queries, value size], of any floating type.
  MutableTensorView output;
  /// [..., heads, queries]: each row's natural log-sum-exp.
  std::optional<MutableTensorView> lse = {};
  /// [..., heads, queries, 2]: each row's maximum and sum, for the backward pass. They are kept apart because
  /// a huge maximum would absorb the sum. float64 for float64 inputs, and float32 otherwise.
  std::optional<MutableTensorView> statistics = {};
};

/// What the forward pass gave, and the loss's gradient with respect to it.
struct Upstream {
  TensorView output;
  TensorView statistics;
  TensorView output_gradient;
  std::optional<TensorView> lse_gradient = {};
};

/// Each gradient has its argument's own shape and is overwritten. An absent one is not computed.
struct Gradients {
  std::optional<MutableTensorView> q = {};
  std::optional<MutableTensorView> k = {};
  std::optional<MutableTensorView> v = {};
  std::optional<MutableTensorView> bias = {};
  std::optional<MutableTensorView> sinks = {};
};

/// The queries whose weights are wanted, in any order. Absent means all of them.
using Rows = std::optional<std::span<const std::int64_t>>;

/// Checks the arguments, and returns the shape of attention's output.
[[nodiscard]] Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v,
                                   const Options& options = {});

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const Outputs& outputs,
               const Options& options = {}, const Context& context = {});

/// `options` must be those of the forward pass, with the same seed.
void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v, const Upstream& upstream,
                        const Gradients& gradients, const Options& options = {}, const Context& context = {});

/// Writes the weights, after dropout, to `outputs.output`: [..., heads, rows, keys].
void attention_weights(const TensorView& q, const TensorView& k, const Outputs& outputs, const Options& options = {},
                       const Rows& rows = {}, const Context& context = {});

/// The backward pass of attention_weights: `upstream.output` is the weights. There is no gradient of v.
void attention_weights_backward(const TensorView& q, const TensorView& k, const Upstream& upstream,
                                const Gradients& gradients, const Options& options = {}, const Rows& rows = {},
                                const Context& context = {});

}  // namespace headwise
