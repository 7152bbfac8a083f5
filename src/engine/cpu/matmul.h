#pragma once

#include <optional>

#include "engine/core/buffer.h"
#include "engine/core/team.h"
#include "headwise/tensor.h"

namespace headwise::cpu {

/// The right-hand side of a product, laid out for the register tile.
class PackedMatrix {
 public:
  /// `type` is float32 or float64. The contents are unspecified until packed.
  PackedMatrix(DType type, Index depth, Index columns);

  /// `matrix` is [depth, columns], of any floating type and strides.
  void pack(const TensorView& matrix, Team& team);
  void unpack(const MutableTensorView& matrix, Team& team) const;

  [[nodiscard]] Index depth() const { return panels_.view().shape[1]; }
  [[nodiscard]] Index columns() const { return columns_; }

  /// c = a·this + addend, where a is [rows, depth] and c is [rows, columns]. The addend is one row, or c itself.
  void multiply(const TensorView& a, const std::optional<TensorView>& addend, const MutableTensorView& c,
                Team& team) const;

 private:
  template <class Void, class Copy>
  void for_whole_and_last_panels(const BasicTensorView<Void>& matrix, const Copy& copy) const;

  Tensor panels_;
  Index columns_ = 0;
};

}  // namespace headwise::cpu
