// A small operation that a ggml builds and computes through its public functions, for Headwise to compare itself with.
#pragma once

#include <vector>

#include "interface.h"

namespace headwise::ggml {

/// What an operation uses. Only what the program has asked for is ever tried, since ggml aborts on what it lacks.
struct Features {
  int key_type = type::f16, value_type = type::f16;
  bool has_mask = false, has_alibi = false, has_softcap = false, has_sinks = false, has_rows = false;

  [[nodiscard]] static Features of(const Tensor& operation);
  /// Under `feature_sets`, for an operation with no `unsupported_reason`.
  [[nodiscard]] std::size_t index() const;
};

inline constexpr std::size_t feature_sets = std::size_t{32} * 32 * 32;

class Trial {
 public:
  Trial(const Interface& ggml, const Features& features);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  /// Null if the fields of what ggml has built are not where they are expected.
  [[nodiscard]] const Tensor* operation() const { return operation_; }

  /// Has ggml compute it, and then Headwise. It throws if Headwise fails. It must run on a thread of its own, outside
  /// any pool of ggml's.
  [[nodiscard]] bool agrees(int threads);

 private:
  /// `number(index)` gives its elements in order.
  template <class Number>
  Tensor* input(int type, std::initializer_list<std::int64_t> sizes, const Number& number);

  const Interface& ggml_;
  std::vector<std::max_align_t> memory_;
  void* context_;
  Tensor* operation_ = nullptr;
  bool has_expected_fields_ = true;
  double tolerance_;
};

}  // namespace headwise::ggml
