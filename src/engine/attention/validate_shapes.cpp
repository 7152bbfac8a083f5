#include <numeric>

#include "engine/attention/validate.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"

namespace headwise {
namespace {

void check_for_device(std::string_view name, const TensorView& view, const TensorView& q) {
  if (view.dtype != q.dtype) {
    fail<InvalidType>(name, " has type ", view.dtype, "; on a GPU, expected ", q.dtype, ", the type of q");
  }
  if (view.shape[-1] > max_device_head_size) {
    fail(name, " has head size ", view.shape[-1], "; on a GPU, expected at most ", max_device_head_size);
  }
}

void check_input(std::string_view name, const TensorView& view) {
  check_floating_or_quantized(name, view);
  if (view.shape.rank() < 2) fail(name, " has shape ", view.shape, "; expected [..., heads, length, head size]");
  check_head_size(name, view);
  if (view.shape[-2] > max_length) {
    fail(name, " has shape ", view.shape, ", so length ", view.shape[-2], "; expected at most ", max_length);
  }
}

/// The batch shape that `view` and the inputs before it broadcast to.
Dims broadcast_batch(const Dims& batch, std::string_view name, const TensorView& view) {
  Dims result = leading(view.shape, 3);
  Dims shorter = batch;
  if (shorter.rank() > result.rank()) std::swap(shorter, result);
  for (int axis = -shorter.rank(); axis < 0; ++axis) {
    if (result[axis] == 1) result[axis] = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != result[axis]) {
      fail(name, " has shape ", view.shape, "; expected leading dimensions that broadcast with ", batch);
    }
  }
  return result;
}

/// k or v as an operand, each of whose heads serves an equal group of query heads.
Operand shared_heads(std::string_view name, const TensorView& view, const Problem& problem) {
  Operand operand = make_operand(view, problem.batch_rank, 3);
  const Index heads = extent(view.shape, 3);
  if (heads == problem.heads) return operand;
  if (heads == 0 || problem.heads % heads != 0 || (problem.heads == 0 && heads != 1)) {
    fail(name, " has shape ", view.shape, ", so ", heads, " heads; expected a divisor of q's ", problem.heads);
  }
  operand.head_group = larger(problem.heads / heads, 1);
  return operand;
}

void select_rows(std::span<const Index> rows, const Placement& placement, Problem& problem) {
  if (problem.queries == 0 && !rows.empty()) fail("rows is not empty, and there are no queries");
  for (const Index row : rows.first(placement.on_device ? 0 : rows.size())) {
    if (row < 0 || row >= problem.queries) {
      fail("rows holds ", row, "; expected the index of one of the ", problem.queries, " queries");
    }
  }
  problem.rows = static_cast<Index>(rows.size());
  problem.selected_queries = rows.data();
}

}  // namespace

void check_head_size(std::string_view name, const TensorView& view) {
  if (view.shape[-1] > max_head_size) {
    fail(name, " has shape ", view.shape, ", so head size ", view.shape[-1], "; expected at most ", max_head_size);
  }
}

void check_same_head_size(const TensorView& k, const TensorView& q) {
  if (k.shape[-1] != q.shape[-1]) {
    fail("k has shape ", k.shape, ", so head size ", k.shape[-1], "; expected ", q.shape[-1], ", that of q ", q.shape);
  }
}

Call::Call(const TensorView& q, const TensorView& k, const TensorView* v, const Options& options, const Rows& rows,
           const Placement& placement) {
  q_shape_ = q.shape;
  k_shape_ = k.shape;
  const TensorView& values = v != nullptr ? *v : k;
  check_floating("q", q);
  check_input("q", q);
  check_input("k", k);
  check_input("v", values);
  if (placement.on_device) {
    check_for_device("k", k, q);
    check_for_device("v", values, q);
  }
  check_same_head_size(k, q);
  if (values.shape[-2] != k.shape[-2]) {
    fail("v has shape ", values.shape, ", so length ", values.shape[-2], "; expected ", k.shape[-2], ", that of k ",
         k.shape);
  }

  Problem& p = problem_;
  const Dims batch = broadcast_batch(broadcast_batch(leading(q.shape, 3), "k", k), "v", values);
  p.batch_rank = batch.rank();
  for (int axis = 0; axis < batch.rank(); ++axis) p.batch_shape[axis] = batch[axis];
  p.batch = element_count(batch);
  p.heads = extent(q.shape, 3);
  if (p.heads == 1) p.heads = extent(k.shape, 3) == 1 ? extent(values.shape, 3) : extent(k.shape, 3);
  p.rows = p.queries = q.shape[-2];
  p.keys = k.shape[-2];
  p.head_size = q.shape[-1];
  p.q = make_operand(q, p.batch_rank, 3);
  p.k = shared_heads("k", k, p);
  p.group = p.k.head_group;
  if (v != nullptr) {
    p.v = shared_heads("v", *v, p);
    p.value_size = v->shape[-1];
    p.group = std::gcd(p.group, p.v.head_group);
    v_shape_ = v->shape;
  }
  if (rows) select_rows(*rows, placement, p);
  apply_options(options, placement, p);
  if (options.bias) bias_shape_ = options.bias->shape;
  if (options.sinks) sinks_shape_ = options.sinks->shape;

  const Index columns = v != nullptr ? p.value_size : p.keys;
  const bool has_heads = q.shape.rank() > 2 || k.shape.rank() > 2 || values.shape.rank() > 2;
  output_shape_ = has_heads ? p.shape({p.heads, p.rows, columns}) : Dims{p.rows, columns};
  (void)element_count(output_shape_);
}

Operand Call::result_operand(const TensorView& view, int inner_axes) const {
  return make_operand(view, problem_.batch_rank, inner_axes);
}

}  // namespace headwise
