#include "engine/attention/validate_memory.h"

#include <span>

#include "engine/core/fail.h"
#include "engine/core/overlap.h"

namespace headwise {
namespace {

template <class View>
const View* if_given(const std::optional<View>& view) {
  return view ? &*view : nullptr;
}

/// One that is not has an error of its own coming.
bool has_addresses(const TensorView& view) { return view.data != nullptr && view.shape.rank() == view.strides.rank(); }

}  // namespace

CallMemory& CallMemory::reads(std::string_view name, const TensorView& view) {
  inputs_.at(count_++) = {name, &view};
  return *this;
}

CallMemory& CallMemory::reads(std::string_view name, const std::optional<TensorView>& view) {
  return view ? reads(name, *view) : *this;
}

CallMemory& CallMemory::reads(const TensorView& q, const TensorView& k, const TensorView* v, const Options& options) {
  reads("q", q).reads("k", k);
  if (v != nullptr) reads("v", *v);
  reads("mask", options.mask).reads("bias", options.bias).reads("alibi", options.alibi).reads("sinks", options.sinks);
  return reads("offsets", options.offsets)
      .reads("key_lengths", options.key_lengths)
      .reads("segments", options.segments);
}

CallMemory& CallMemory::reads(const Sequences& sequences) {
  reads("query_starts", sequences.query_starts);
  return reads("key_starts", sequences.key_starts).reads("block_table", sequences.block_table);
}

CallMemory& CallMemory::reads(const Upstream& upstream) {
  reads("output", upstream.output).reads("statistics", upstream.statistics);
  return reads("output_gradient", upstream.output_gradient).reads("lse_gradient", upstream.lse_gradient);
}

void CallMemory::check(std::string_view name, const MutableTensorView& result) const { check({Result{name, &result}}); }

void CallMemory::check(const Outputs& outputs) const {
  check({{"output", &outputs.output}, {"lse", if_given(outputs.lse)}, {"statistics", if_given(outputs.statistics)}});
}

void CallMemory::check(const Gradients& gradients) const {
  check({{"the gradient of q", if_given(gradients.q)},
         {"the gradient of k", if_given(gradients.k)},
         {"the gradient of v", if_given(gradients.v)},
         {"the gradient of bias", if_given(gradients.bias)},
         {"the gradient of sinks", if_given(gradients.sinks)}});
}

void CallMemory::check(const HeadStats& results) const {
  check({{"entropy", if_given(results.entropy)},
         {"mean_distance", if_given(results.mean_distance)},
         {"max_weight", if_given(results.max_weight)},
         {"previous", if_given(results.previous)},
         {"same", if_given(results.same)},
         {"next", if_given(results.next)},
         {"first", if_given(results.first)},
         {"received", if_given(results.received)},
         {"pooled", if_given(results.pooled)},
         {"top_weights", if_given(results.top_weights)},
         {"top_keys", if_given(results.top_keys)},
         {"on_targets", if_given(results.on_targets)}});
}

void CallMemory::check(std::initializer_list<Result> results) const {
  for (const Result& result : results) {
    if (result.view == nullptr || !has_addresses(*result.view)) continue;
    const TensorView written = *result.view;
    const auto check_apart = [&](std::string_view name, const TensorView& other) {
      if (has_addresses(other) && overlaps(written, other)) {
        fail(result.name, " overlaps ", name, " in memory; a result needs memory of its own");
      }
    };
    if (overlaps_itself(written)) {
      fail(result.name, " has shape ", written.shape, " and strides ", written.strides,
           ", so some of its elements share their memory; a result cannot be broadcast or overlap itself");
    }
    for (const auto& input : std::span(inputs_).first(count_)) check_apart(input.name, *input.view);
    for (const Result& earlier : std::span(results.begin(), &result)) {
      if (earlier.view != nullptr) check_apart(earlier.name, *earlier.view);
    }
  }
}

}  // namespace headwise
