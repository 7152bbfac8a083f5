// A batch's gradient, gathered from several threads in an order that only the batch's shape decides.
#pragma once

#include <map>
#include <vector>

#include "models/layers/matrix_ops.h"
#include "models/runtime/state.h"

namespace headwise::runtime {

class BatchGradients {
 public:
  BatchGradients(const State& state, Index accumulators);

  /// Call before each batch, with the positions of all its micro-batches.
  void clear_tables(Index positions);

  /// Each accumulator has a copy of the dense part, which its micro-batches of the batch fill one after another.
  [[nodiscard]] float* accumulator(Index index) const { return accumulators_[index].data(); }

  /// Keeps the gradient of the table rows that `node` looked up for the batch's positions from `first_position` on.
  /// Null `ids` means the positions in sequences of `length`.
  void record_lookups(NodeId node, Index first_position, const layers::Matrix& gradient, const std::int32_t* ids,
                      Index length, Team& team);

  /// Joins the tables and the first `accumulators` accumulators into total(), and returns its norm.
  [[nodiscard]] double join(Index accumulators, Team& team);
  [[nodiscard]] float* total() const { return accumulator(0); }

 private:
  struct Lookups {
    std::size_t weight;
    Index rows_per_position;
    Buffer<float> gradients = {};
    Index capacity = 0;
    /// −1 where a row is unused.
    std::vector<std::int32_t> ids = {};
  };

  /// A task of join(): a run of the dense part, or some rows of a table.
  struct Share {
    std::optional<std::size_t> table;
    Range range;
    double squares = 0;
  };

  [[nodiscard]] double scatter(std::size_t table, Range rows) const;

  const Layout& layout_;
  std::vector<Buffer<float>> accumulators_;
  std::vector<const float*> other_accumulators_;
  std::map<NodeId, Lookups> lookups_;
  std::vector<Share> shares_;
};

}  // namespace headwise::runtime
