#include "engine/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "engine/core/buffer.h"
#include "engine/core/formats.h"
#include "engine/core/views.h"

namespace headwise::reference {
namespace {

constexpr double hidden = -std::numeric_limits<double>::infinity();

/// One head of one batch entry.
struct Head {
  const Problem& problem;
  Index entry;
  Index head;
  /// The rows of q, k and v in float64. Each is converted when it is first wanted, so a hidden one is never read.
  mutable std::vector<std::vector<double>> queries = {}, keys = {}, values = {};

  [[nodiscard]] const double* q(Index row) const { return widened(queries, problem.q, row, problem.head_size); }
  [[nodiscard]] const double* k(Index row) const { return widened(keys, problem.k, row, problem.head_size); }
  [[nodiscard]] const double* v(Index row) const { return widened(values, problem.v, row, problem.value_size); }

  const double* widened(std::vector<std::vector<double>>& rows, const Operand& operand, Index row, Index size) const {
    if (row >= std::ssize(rows)) rows.resize(row + 1);
    while (std::ssize(rows[row]) < size) rows[row].push_back(get(operand, row, std::ssize(rows[row])));
    return rows[row].data();
  }

  /// Adds factor·terms to a row of a contiguous float64 sum.
  void add_row(const Operand& sum, Index row, double factor, const double* terms, Index size) const {
    if (!sum || size == 0) return;
    auto* total = reinterpret_cast<double*>(problem.address(sum, entry, head, row));
    for (Index d = 0; d < size; ++d) total[d] += factor * terms[d];
  }

  [[nodiscard]] double get(const Operand& operand, Index row = 0, Index column = 0) const {
    if (is_quantized(operand.dtype))
      return read_quantized(problem.address(operand, entry, head, row), operand.dtype, column);
    return read_number(problem.address(operand, entry, head, row, column), operand.dtype);
  }

  [[nodiscard]] Index integer(const Operand& operand, Index column = 0) const {
    return read_integer(problem.address(operand, entry, 0, 0, column), operand.dtype);
  }

  void set(const Operand& operand, Index row, Index column, double value) const {
    if (operand) write_number(problem.address(operand, entry, head, row, column), operand.dtype, value);
  }

  void add(const Operand& operand, Index row, Index column, double value) const {
    if (operand) set(operand, row, column, get(operand, row, column) + value);
  }

  [[nodiscard]] Index position(Index query) const {
    return query + problem.offset + (problem.offsets ? integer(problem.offsets) : 0);
  }

  [[nodiscard]] bool sees(Index query, Index key) const {
    const Index at = position(query);
    if (key < at - problem.window_left || key > at + problem.window_right) return false;
    if (problem.key_lengths && problem.keys_before + key >= integer(problem.key_lengths)) return false;
    if (problem.mask && get(problem.mask, query, key) == 0) return false;
    if (problem.bias && get(problem.bias, query, key) == hidden) return false;
    if (!problem.segments) return true;
    const Index own = problem.keys_before + at;
    return own >= 0 && own < problem.all_keys() &&
           integer(problem.segments, own) == integer(problem.segments, problem.keys_before + key);
  }
};

/// One query's scores, softmax and dropout.
Row row_of(const Head& at, Index query) {
  const Problem& problem = at.problem;
  const double sink = problem.sinks ? at.get(problem.sinks) : hidden;
  const double slope = problem.alibi ? at.get(problem.alibi) : 0;
  const std::vector<double> zeros(problem.keys);
  Row row{.products = zeros,
          .capped = zeros,
          .scores = std::vector(zeros.size(), hidden),
          .maximum = sink,
          .exponentials = zeros,
          .softmax = zeros,
          .dropout = zeros};

  for (Index key = 0; key < problem.keys; ++key) {
    if (!at.sees(query, key)) continue;
    double score = std::inner_product(at.q(query), at.q(query) + problem.head_size, at.k(key), 0.0);
    row.products[key] = score;
    score *= problem.scale;
    if (problem.score_mod.softcap > 0) score = problem.score_mod.softcap * std::tanh(score / problem.score_mod.softcap);
    row.capped[key] = score;
    if (problem.bias) score += at.get(problem.bias, query, key);
    row.scores[key] = score - slope * static_cast<double>(std::abs(at.position(query) - key));
    row.maximum = std::max(row.maximum, row.scores[key]);
  }

  const auto exponential = [&](double score) { return score == hidden ? 0 : std::exp(score - row.maximum); };
  row.sum = exponential(sink);
  std::ranges::transform(row.scores, row.exponentials.begin(), exponential);
  for (const double term : row.exponentials) row.sum += term;
  if (row.sum == 0) return row;
  row.sink_weight = exponential(sink) / row.sum;
  const std::uint64_t hash = problem.dropout.row_hash(at.entry, at.head, query);
  for (Index key = 0; key < problem.keys; ++key) {
    row.softmax[key] = row.exponentials[key] / row.sum;
    row.dropout[key] = problem.dropout.keeps(hash, key) ? problem.dropout.kept_scale : 0;
  }
  return row;
}

template <class Visit>
void for_each_row(const Problem& problem, const Visit& visit) {
  for (Index entry = 0; entry < problem.batch; ++entry) {
    for (Index head = 0; head < problem.heads; ++head) {
      const Head at{problem, entry, head};
      for (Index row = 0; row < problem.rows; ++row) visit(at, row, row_of(at, problem.query_of(row)));
    }
  }
}

void forward(const Problem& problem, const ForwardResults& results, Team& /*team*/) {
  for_each_row(problem, [&](const Head& at, Index index, const Row& row) {
    std::vector<double> output(problem.v ? problem.value_size : problem.keys);
    for (Index key = 0; key < problem.keys; ++key) {
      if (row.scores[key] == hidden) continue;
      const double weight = row.softmax[key] * row.dropout[key];
      if (!problem.v) output[key] = weight;
      const double* value = at.v(key);
      for (Index d = 0; d < problem.value_size; ++d) output[d] += weight * value[d];
    }
    for (Index d = 0; d < std::ssize(output); ++d) at.set(results.output, index, d, output[d]);
    at.set(results.lse, index, 0, row.maximum + std::log(row.sum));
    at.set(results.statistics, index, 0, row.maximum);
    at.set(results.statistics, index, 1, row.sum);
  });
}

/// A float64 sum with a gradient's shape. It is addressed as its argument is, so broadcasting adds up by itself.
class Sum {
 public:
  Sum(const Problem& problem, const std::optional<MutableTensorView>& gradient, const Operand& argument, int inner_axes)
      : gradient_(gradient) {
    if (!gradient) return;
    total_ = Tensor::zeros(DType::float64, gradient->shape);
    operand_ = make_operand(total_.view(), problem.batch_rank, inner_axes);
    operand_.head_group = argument.head_group;
  }

  [[nodiscard]] const Operand& operand() const { return operand_; }

  void store() const {
    if (!gradient_) return;
    const int rank = gradient_->shape.rank();
    for (Index index = 0; index < element_count(gradient_->shape); ++index) {
      write_number(slice_address(*gradient_, rank, index), gradient_->dtype,
                   read<double>(slice_address(total_.view(), rank, index)));
    }
  }

 private:
  std::optional<MutableTensorView> gradient_;
  Tensor total_;
  Operand operand_;
};

void backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients, Team& /*team*/) {
  const Sum dq(problem, gradients.q, problem.q, 3);
  const Sum dk(problem, gradients.k, problem.k, 3);
  const Sum dv(problem, gradients.v, problem.v, 3);
  const Sum dbias(problem, gradients.bias, problem.bias, 3);
  const Sum dsinks(problem, gradients.sinks, problem.sinks, 1);
  for_each_row(problem, [&](const Head& at, Index index, const Row& row) {
    const Index query = problem.query_of(index);
    std::vector<double> doutput(problem.value_size);
    for (Index d = 0; d < problem.value_size; ++d) doutput[d] = at.get(inputs.output_gradient, index, d);
    // dP = dropout · (dO·v), and delta = Σ P·dP − dlse
    std::vector<double> dsoftmax(problem.keys);
    double delta = inputs.lse_gradient ? -at.get(inputs.lse_gradient, index) : 0;
    for (Index key = 0; key < problem.keys; ++key) {
      if (row.scores[key] == hidden) continue;
      double dweight = problem.v ? 0 : at.get(inputs.output_gradient, index, key);
      dweight = std::inner_product(doutput.begin(), doutput.end(), at.v(key), dweight);
      at.add_row(dv.operand(), key, row.softmax[key] * row.dropout[key], doutput.data(), problem.value_size);
      dsoftmax[key] = dweight * row.dropout[key];
      delta += row.softmax[key] * dsoftmax[key];
    }
    at.add(dsinks.operand(), 0, 0, -row.sink_weight * delta);
    // dS = P·(dP − delta)
    for (Index key = 0; key < problem.keys; ++key) {
      if (row.scores[key] == hidden) continue;
      double dscore = row.softmax[key] * (dsoftmax[key] - delta);
      at.add(dbias.operand(), query, key, dscore);
      if (problem.score_mod.softcap > 0) dscore *= 1 - std::pow(row.capped[key] / problem.score_mod.softcap, 2);
      at.add_row(dq.operand(), query, problem.scale * dscore, at.k(key), problem.head_size);
      at.add_row(dk.operand(), key, problem.scale * dscore, at.q(query), problem.head_size);
    }
  });
  for (const Sum* sum : {&dq, &dk, &dv, &dbias, &dsinks}) sum->store();
}

}  // namespace

Row compute_row(const Problem& problem, Index entry, Index head, Index query) {
  return row_of({problem, entry, head}, query);
}

const Backend backend{forward, backward};

}  // namespace headwise::reference
