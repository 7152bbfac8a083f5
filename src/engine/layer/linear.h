// input·weight + bias over the last axis, forward and backward.
#pragma once

#include <memory>

#include "engine/cpu/matmul.h"

namespace headwise {

/// Its parts never change, so a copy is a snapshot.
struct Linear {
  std::shared_ptr<const cpu::PackedMatrix> weight;
  /// Null for none.
  std::shared_ptr<const Tensor> bias;

  /// `output` may have any type and strides.
  void forward(const TensorView& input, const MutableTensorView& output, Team& team) const;

  /// Adds output_gradient·weightᵀ to a contiguous `input_gradient`.
  void add_input_gradient(const TensorView& output_gradient, const MutableTensorView& input_gradient, Team& team) const;
};

/// weight_gradient = inputᵀ·output_gradient, computed in `type`.
void weight_gradient(const TensorView& input, const TensorView& output_gradient, const MutableTensorView& gradient,
                     DType type, Team& team);

}  // namespace headwise
