#include "operators.h"

namespace headwise::ort {
namespace {

template <class T>
struct Appending {
  /// [batch, length, heads, size]
  View<const T> added;
  const Index* starts;
  /// [batch, heads, length, size]. They are the same memory if the caller has bound them so.
  View<const T> past;
  View<T> present;

  static void write_head(void* erased, std::size_t task) {
    const auto& [added, starts, past, present] = *static_cast<const Appending*>(erased);
    const auto index = static_cast<Index>(task);
    const Index heads = present.shape[heads_axis];
    const Index size = present.shape[columns_axis];
    const Index length = added.shape[heads_axis];
    const Index start = starts[index / heads];
    T* head = present.data + index * present.shape[rows_axis] * size;
    if (present.data != past.data) {
      std::copy_n(past.data + index * past.shape[rows_axis] * size, start * size, head);
      std::fill(head + (start + length) * size, head + present.shape[rows_axis] * size, T{});
    }
    for (Index row = 0; row < length; ++row) {
      std::copy_n(added.data + ((index / heads * length + row) * heads + index % heads) * size, size,
                  head + (start + row) * size);
    }
  }
};

}  // namespace

template <class T>
void Append<T>::compute(Run& run) {
  const auto added = run.input<T>(0);
  const auto starts = run.input<Index>(1);
  auto past = run.input<T>(3);
  if (!past) past.shape[rows_axis] = 0;
  require(added.rank == 4, "the new rows are not [batch, length, heads, size]");
  const Index shape[] = {added.shape[batch_axis], added.shape[rows_axis],
                         std::max(run.scalar(2, Index{0}), past.shape[rows_axis]), added.shape[columns_axis]};
  require(!past || (past.rank == 4 && past.shape[batch_axis] == shape[0] && past.shape[heads_axis] == shape[1] &&
                    past.shape[columns_axis] == shape[3]),
          "the cache differs from the new rows in its batch, heads or size");
  require(starts.count() == shape[0], "there is not one length for each sequence");
  const Index last_start = std::min(past.shape[rows_axis], shape[2] - added.shape[heads_axis]);
  require(
      std::all_of(starts.data, starts.data + shape[0], [&](Index start) { return start >= 0 && start <= last_start; }),
      "a sequence's length does not fit its new tokens and the cache");
  Appending<T> job{added, starts.data, past, run.output<T>(shape)};
  if (job.present.count() > 0) run.for_each(shape[0] * shape[1], Appending<T>::write_head, &job);
}

template class Append<float>;
template class Append<Half>;

}  // namespace headwise::ort
