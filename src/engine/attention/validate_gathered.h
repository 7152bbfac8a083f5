#pragma once

#include <vector>

#include "engine/attention/validate.h"

namespace headwise {

/// A checked call whose keys are the rows of k and v that `key_rows` lists. They are read in place, as pages of one
/// key.
class GatheredCall {
 public:
  GatheredCall(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& key_rows,
               const Options& options);
  GatheredCall(const GatheredCall&) = delete;
  GatheredCall& operator=(const GatheredCall&) = delete;

  [[nodiscard]] const Call& call() const { return call_; }

 private:
  Call call_;
  /// A copy, which no other thread can change.
  std::vector<Index> rows_;
};

}  // namespace headwise
