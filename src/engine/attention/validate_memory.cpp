#include "engine/attention/validate_memory.h"

#include <span>

#include "engine/core/fail.h"
#include "engine/core/views.h"

namespace headwise {
namespace {

/// One that is not has an error of its own coming.
bool has_addresses(const TensorView& view) { return view.data != nullptr && view.shape.rank() == view.strides.rank(); }

}  // namespace

CallMemory& CallMemory::reads(std::string_view name, const TensorView& view) {
  inputs_.at(input_count_++) = {name, &view};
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

CallMemory& CallMemory::writes(std::string_view name, const MutableTensorView& result) {
  const TensorView written = result;
  if (!has_addresses(written)) return *this;
  if (overlaps_itself(written)) {
    fail(name, " has shape ", written.shape, " and strides ", written.strides,
         ", so some of its elements share their memory; a result cannot be broadcast or overlap itself");
  }
  const auto check_apart = [&](std::string_view other_name, const TensorView& other) {
    if (has_addresses(other) && overlaps(written, other)) {
      fail(name, " overlaps ", other_name, " in memory; a result needs memory of its own");
    }
  };
  for (const auto& input : std::span(inputs_).first(input_count_)) check_apart(input.name, *input.view);
  for (const auto& earlier : std::span(results_).first(result_count_)) check_apart(earlier.name, *earlier.view);
  results_.at(result_count_++) = {name, &result};
  return *this;
}

CallMemory& CallMemory::writes(std::string_view name, const std::optional<MutableTensorView>& result) {
  return result ? writes(name, *result) : *this;
}

void CallMemory::writes(const Outputs& outputs) {
  writes("output", outputs.output).writes("lse", outputs.lse).writes("statistics", outputs.statistics);
}

void CallMemory::writes(const Gradients& gradients) {
  writes("the gradient of q", gradients.q);
  writes("the gradient of k", gradients.k);
  writes("the gradient of v", gradients.v);
  writes("the gradient of bias", gradients.bias);
  writes("the gradient of sinks", gradients.sinks);
}

}  // namespace headwise
