#include "trial.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>

#include "../operation.h"

namespace headwise::ggml {
namespace {

// No two are equal, so that axes which were swapped would show. Six heads have ALiBi slopes of both of its series.
constexpr std::int64_t head_size = 64, trial_queries = 5, trial_keys = 32, query_heads = 6, key_heads = 3, batch = 2;
/// Older builds require a mask with a multiple of this many rows.
constexpr std::int64_t mask_rows = 64;
constexpr float trial_scale = 0.3F, trial_max_bias = 6, trial_softcap = 1.5F;

/// From −1 to 1.
float noise(std::int64_t index, std::uint64_t salt) {
  std::uint64_t bits = (static_cast<std::uint64_t>(index) + (salt << 32U)) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 31U)) * 0xbf58476d1ce4e5b9U;
  return static_cast<float>(bits >> 48U) / 32768 - 1;
}

}  // namespace

Features Features::of(const Tensor& operation) {
  const auto has = [&](Source source) { return operation.src[source] != nullptr; };
  return {operation.src[k_source]->type,
          operation.src[v_source]->type,
          has(mask_source),
          has(mask_source) && parameter(operation, max_bias) > 0,
          parameter(operation, softcap) != 0,
          has(sinks_source),
          has(rows_source)};
}

std::size_t Features::index() const {
  auto number = static_cast<std::size_t>(key_type) * 32 + static_cast<std::size_t>(value_type);
  for (const bool flag : {has_mask, has_alibi, has_softcap, has_sinks, has_rows}) number = 2 * number + (flag ? 1 : 0);
  return number;
}

template <class Number>
Tensor* Trial::input(int type, std::initializer_list<std::int64_t> sizes, const Number& number) {
  std::int64_t ne[4] = {1, 1, 1, 1};
  std::ranges::copy(sizes, ne);
  Tensor* tensor = ggml_.new_tensor_4d(context_, type, ne[0], ne[1], ne[2], ne[3]);
  has_expected_fields_ &= tensor->type == type && std::ranges::equal(tensor->ne, ne) &&
                          tensor->nb[0] == ggml_.type_size(type) && tensor->nb[3] == tensor->nb[2] * ne[2];
  std::vector<float> numbers(ne[0] * ne[1] * ne[2] * ne[3]);
  for (std::int64_t index = 0; float& element : numbers) element = number(index++);
  if (type == type::i32) {
    std::ranges::copy(numbers, static_cast<std::int32_t*>(ggml_.get_data(tensor)));
  } else {
    ggml_.quantize_chunk(type, numbers.data(), ggml_.get_data(tensor), 0, ne[1] * ne[2] * ne[3], ne[0], nullptr);
  }
  return tensor;
}

// ggml rounds the queries to the type of the keys, or to 8 bits, and may sum in float16.
Trial::Trial(const Interface& ggml, const Features& features)
    : ggml_(ggml),
      memory_((std::size_t{4} << 20U) / sizeof(std::max_align_t)),
      context_(ggml.init({memory_.size() * sizeof(std::max_align_t), memory_.data(), false})),
      tolerance_(features.key_type == type::f16 || features.key_type == type::f32 ? 5e-3 : 1e-2) {
  if (context_ == nullptr) return;
  const auto noisy = [](std::uint64_t salt) { return [salt](std::int64_t index) { return noise(index, salt); }; };
  const std::int64_t caches = features.has_rows ? 1 : batch;
  Tensor* sources[source_count] = {
      input(type::f32, {head_size, trial_queries, query_heads, batch}, noisy(1)),
      input(features.key_type, {head_size, trial_keys, key_heads, caches}, noisy(2)),
      input(features.value_type, {head_size, trial_keys, key_heads, caches}, noisy(3)),
  };
  if (features.has_mask) {
    sources[mask_source] = input(type::f16, {trial_keys, mask_rows, 1, batch},
                                 [](std::int64_t index) { return index % 3 == 1 ? -INFINITY : 3 * noise(index, 4); });
  }
  const float bias = features.has_alibi ? trial_max_bias : 0;
  const float cap = features.has_softcap ? trial_softcap : 0;
  auto& [q, k, v, mask, sinks, rows] = sources;
  Tensor* operation = nullptr;
  if (features.has_rows) {
    rows = input(type::i32, {trial_keys, batch},
                 [](std::int64_t index) { return static_cast<float>((5 * index + index / trial_keys) % trial_keys); });
    operation = ggml.flash_attn_ext_rows(context_, q, k, v, mask, rows, trial_scale, bias, cap);
  } else {
    operation = ggml.flash_attn_ext(context_, q, k, v, mask, trial_scale, bias, cap, nullptr, nullptr, nullptr, 0, 0);
  }
  if (features.has_sinks) {
    sinks = input(type::f32, {query_heads}, [](std::int64_t index) { return 4 + noise(index, 5); });
    ggml.add_sinks(operation, sinks);
  }
  const bool is_as_expected = has_expected_fields_ &&
                              std::ranges::equal(sources, std::span(operation->src, source_count)) &&
                              parameter(*operation, scale) == trial_scale && parameter(*operation, max_bias) == bias &&
                              parameter(*operation, softcap) == cap;
  if (is_as_expected) operation_ = operation;
}

Trial::~Trial() {
  if (context_ != nullptr) ggml_.free(context_);
}

bool Trial::agrees(int threads) {
  void* graph = ggml_.new_graph(context_);
  ggml_.build_forward_expand(graph, operation_);
  if (ggml_.graph_compute_with_ctx(context_, graph, threads) != 0 || unsupported_reason(*operation_) != nullptr) {
    return false;
  }
  const std::span output(static_cast<float*>(operation_->data), head_size * trial_queries * query_heads * batch);
  const std::vector<float> theirs(output.begin(), output.end());
  if (attend(*operation_, {sizeof(headwise_context), 1, nullptr, nullptr, nullptr}) != HEADWISE_OK) {
    throw std::runtime_error(headwise_error_message());
  }
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < output.size(); ++index) {
    error += std::pow(output[index] - theirs[index], 2);
    size += std::pow(output[index], 2);
  }
  return error <= tolerance_ * tolerance_ * size;
}

}  // namespace headwise::ggml
