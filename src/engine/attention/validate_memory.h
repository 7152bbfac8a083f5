// The kernels read their inputs again after they have begun to write, so a result must have its memory to itself.
#pragma once

#include <array>
#include <string_view>

#include "headwise/varlen.h"

namespace headwise {

/// The tensors of one call. It refers to them, so they must outlive it.
class CallMemory {
 public:
  CallMemory& reads(std::string_view name, const TensorView& view);
  CallMemory& reads(std::string_view name, const std::optional<TensorView>& view);
  /// A null `v` is absent.
  CallMemory& reads(const TensorView& q, const TensorView& k, const TensorView* v, const Options& options);
  CallMemory& reads(const Sequences& sequences);
  CallMemory& reads(const Upstream& upstream);

  /// Each throws InvalidArgument if a result overlaps itself, or any tensor that was named before it.
  CallMemory& writes(std::string_view name, const MutableTensorView& result);
  CallMemory& writes(std::string_view name, const std::optional<MutableTensorView>& result);
  void writes(const Outputs& outputs);
  void writes(const Gradients& gradients);

 private:
  template <class View>
  struct Named {
    std::string_view name;
    const View* view = nullptr;
  };
  std::array<Named<TensorView>, 20> inputs_;
  std::array<Named<MutableTensorView>, 12> results_;
  std::size_t input_count_ = 0, result_count_ = 0;
};

}  // namespace headwise
