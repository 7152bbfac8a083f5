// The kernels read their inputs again after they have begun to write, so a result must have its memory to itself.
#pragma once

#include <array>
#include <string_view>

#include "headwise/head_stats.h"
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

  /// Each throws InvalidArgument if a result overlaps itself, another, or anything that is read.
  void check(std::string_view name, const MutableTensorView& result) const;
  void check(const Outputs& outputs) const;
  void check(const Gradients& gradients) const;
  void check(const HeadStats& results) const;

 private:
  template <class View>
  struct Named {
    std::string_view name;
    const View* view = nullptr;
  };
  using Result = Named<MutableTensorView>;

  void check(std::initializer_list<Result> results) const;

  std::array<Named<TensorView>, 20> inputs_;
  std::size_t count_ = 0;
};

}  // namespace headwise
