// A batch's gradient, gathered from several threads in an order that only the batch's shape decides.
#pragma once

#include <map>
#include <vector>

#include "model/samples.h"
#include "nn/matrix_ops.h"

namespace headwise::model {

class BatchGradients {
 public:
  BatchGradients(const State& state, const Samples& samples, Index batch_size, Index lanes);

  /// Call before each batch.
  void clear_tables();

  /// Each lane has a copy of the dense part, which its parts of the batch fill one after another.
  [[nodiscard]] float* lane(Index index) const { return lanes_[index].data(); }

  /// Keeps the gradient of the table rows that `node` looked up for the batch's samples from `first_sample` on.
  /// Null `ids` means the positions in sequences of `length`.
  void record_lookups(NodeId node, Index first_sample, const nn::Matrix& gradient, const std::int32_t* ids,
                      Index length, Team& team);

  /// Joins the tables and the first `lanes` lanes into total(), and returns its norm.
  [[nodiscard]] double join(Index lanes, Team& team);
  [[nodiscard]] float* total() const { return lane(0); }

 private:
  struct Lookups {
    std::size_t weight;
    Index rows_per_sample;
    Floats gradients;
    /// −1 where a row is unused.
    std::vector<std::int32_t> ids;
  };

  /// A task of join(): a run of the dense part, or some rows of a table.
  struct Share {
    std::optional<std::size_t> table;
    Range range;
    double squares = 0;
  };

  [[nodiscard]] double scatter(std::size_t table, Range rows) const;

  const Layout& layout_;
  std::vector<Floats> lanes_;
  std::vector<const float*> other_lanes_;
  std::map<NodeId, Lookups> lookups_;
  std::vector<Share> shares_;
};

}  // namespace headwise::model
