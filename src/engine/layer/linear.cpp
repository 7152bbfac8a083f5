#include "engine/layer/linear.h"

#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"

namespace headwise {
namespace {

/// `view` as a matrix, if its tokens are evenly spaced.
template <class Void>
std::optional<BasicTensorView<Void>> as_matrix(const BasicTensorView<Void>& view) {
  Index rows = 1;
  Index stride = 0;
  for (int axis = view.shape.rank() - 2; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (rows == 1) stride = view.strides[axis];
    if (view.strides[axis] != rows * stride && element_count(view.shape) > 0) return std::nullopt;
    rows *= view.shape[axis];
  }
  return BasicTensorView<Void>(view.data, view.dtype, {rows, view.shape[-1]}, {stride, view.strides[-1]});
}

/// A contiguous tensor as a matrix with one row for each token.
MutableTensorView rows_of(const MutableTensorView& contiguous) {
  const Index width = contiguous.shape[-1];
  return {contiguous.data, contiguous.dtype, {element_count(leading(contiguous.shape, 1)), width}, {width, 1}};
}

/// The same for any tensor. It is copied only if its strides allow no such view.
struct TokenRows {
  Tensor copy;
  TensorView view;

  TokenRows(const TensorView& tokens, Team& team) {
    if (const auto matrix = as_matrix(tokens)) {
      view = *matrix;
      return;
    }
    copy = Tensor(tokens.dtype, tokens.shape);
    cpu::copy_to(copy.view(), tokens, team);
    view = rows_of(copy.view());
  }
};

}  // namespace

void Linear::forward(const TensorView& input, const MutableTensorView& output, Team& team) const {
  const TokenRows rows(input, team);
  const std::optional<TensorView> addend = bias ? std::optional<TensorView>(bias->view()) : std::nullopt;
  if (const auto matrix = as_matrix(output)) {
    weight->multiply(rows.view, addend, *matrix, team);
    return;
  }
  const Tensor result(output.dtype, output.shape);
  weight->multiply(rows.view, addend, rows_of(result.view()), team);
  cpu::copy_to(output, result.view(), team);
}

void Linear::add_input_gradient(const TensorView& output_gradient, const MutableTensorView& input_gradient,
                                Team& team) const {
  const Tensor plain(input_gradient.dtype, {weight->depth(), weight->columns()});
  weight->unpack(plain.view(), team);
  cpu::PackedMatrix transpose(input_gradient.dtype, weight->columns(), weight->depth());
  transpose.pack(transposed(plain.view(), 0, 1), team);
  const MutableTensorView total = rows_of(input_gradient);
  transpose.multiply(TokenRows(output_gradient, team).view, total, total, team);
}

void weight_gradient(const TensorView& input, const TensorView& output_gradient, const MutableTensorView& gradient,
                     DType type, Team& team) {
  const TokenRows right(output_gradient, team);
  cpu::PackedMatrix packed(type, right.view.shape[0], right.view.shape[1]);
  packed.pack(right.view, team);
  packed.multiply(transposed(TokenRows(input, team).view, 0, 1), std::nullopt, gradient, team);
}

}  // namespace headwise
