// Two views meet where Σ stride·index, over the axes of both, equals the distance from the first's lowest byte to the
// second's highest. The search fixes the index of the longest stride first, and in a usual layout has one or two
// choices.
#include "engine/core/views.h"

#include <cstdlib>
#include <numeric>
#include <span>

#include "engine/core/formats.h"

namespace headwise {
namespace {

/// The sums of terms stride·index, each with an index from 0 to its own last.
class StrideSums {
 public:
  void add(Index stride, Index last) {
    if (stride == 0 || last == 0) return;
    for (Term& term : std::span(terms_).first(count_)) {
      if (term.stride != stride) continue;
      term.last += last;
      return;
    }
    int place = count_++;
    for (; place > 0 && terms_.at(place - 1).stride > stride; --place) terms_.at(place) = terms_.at(place - 1);
    terms_.at(place) = {stride, last};
  }

  [[nodiscard]] bool may_equal(Index total) { return may_equal(total, count_); }

 private:
  struct Term {
    Index stride = 0, last = 0;
  };

  /// With the `count` shortest strides.
  bool may_equal(Index total, int count) {
    if (count == 0) return total == 0;
    if (--steps_left_ < 0) return true;
    const Term longest = terms_.at(count - 1);
    Index rest = 0;
    Index divisor = longest.stride;
    for (const Term& term : std::span(terms_).first(count - 1)) {
      rest += term.stride * term.last;
      divisor = std::gcd(divisor, term.stride);
    }
    if (total < 0 || total % divisor != 0) return false;
    const Index last = smaller(longest.last, total / longest.stride);
    for (Index index = ceil_div(larger(total - rest, 0), longest.stride); index <= last; ++index) {
      if (may_equal(total - index * longest.stride, count - 1)) return true;
    }
    return false;
  }

  /// By rising stride: each axis of two views, and the bytes of an element.
  std::array<Term, 2 * max_rank + 1> terms_;
  int count_ = 0;
  int steps_left_ = 1 << 20;
};

/// A view as bytes: an element's are one more axis, and every stride is positive.
struct Bytes {
  explicit Bytes(const TensorView& view)
      : shape(view.shape),
        strides(view.strides),
        element(size_of(view.dtype)),
        lowest(static_cast<Index>(reinterpret_cast<std::uintptr_t>(view.data))),
        highest(lowest + element - 1) {
    if (is_quantized(view.dtype) && shape.rank() > 0) shape[-1] = bytes_of_blocks(view.dtype, shape[-1]);
    for (int axis = 0; axis < shape.rank(); ++axis) {
      const Index stride = shape[axis] > 1 ? strides[axis] * element : 0;
      (stride < 0 ? lowest : highest) += stride * (shape[axis] - 1);
      strides[axis] = std::abs(stride);
    }
  }

  void add_to(StrideSums& sums) const {
    sums.add(1, element - 1);
    for (int axis = 0; axis < shape.rank(); ++axis) sums.add(strides[axis], shape[axis] - 1);
  }

  Dims shape, strides;
  Index element, lowest, highest;
};

bool share_a_byte(const Bytes& first, const Bytes& second) {
  if (first.highest < second.lowest || second.highest < first.lowest) return false;
  StrideSums sums;
  first.add_to(sums);
  second.add_to(sums);
  return sums.may_equal(second.highest - first.lowest);
}

}  // namespace

bool overlaps(const TensorView& first, const TensorView& second) {
  return element_count(first.shape) > 0 && element_count(second.shape) > 0 && share_a_byte(Bytes(first), Bytes(second));
}

// Two elements that meet first differ on some axis, and may be moved back until one of them has index 0 there.
bool overlaps_itself(const TensorView& view) {
  if (element_count(view.shape) == 0) return false;
  Bytes front(view);
  for (int axis = 0; axis < front.shape.rank(); ++axis) {
    if (front.shape[axis] == 1) continue;
    Bytes others = front;
    others.lowest += front.strides[axis];
    --others.shape[axis];
    front.highest -= front.strides[axis] * (front.shape[axis] - 1);
    front.shape[axis] = 1;
    if (share_a_byte(front, others)) return true;
  }
  return false;
}

}  // namespace headwise
