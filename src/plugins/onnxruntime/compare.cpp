#include <cmath>
#include <limits>
#include <map>
#include <mutex>

#include "operators.h"

namespace headwise::ort {
namespace {

std::mutex differences_mutex;
std::map<Index, double> largest_differences;

/// Relative to the norm of `expected`. It is infinite if they differ in shape, or in where they are finite.
double difference_of(const View<const float>& expected, const View<const float>& actual) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (expected.rank != actual.rank || expected.shape != actual.shape) return infinity;
  double error = 0;
  double norm = 0;
  for (Index index = 0, count = expected.count(); index < count; ++index) {
    const double theirs = expected.data[index];
    const double ours = actual.data[index];
    if (std::isfinite(theirs) && std::isfinite(ours)) {
      error += (ours - theirs) * (ours - theirs);
      norm += theirs * theirs;
    } else if (ours != theirs && !(std::isnan(ours) && std::isnan(theirs))) {
      return infinity;
    }
  }
  return std::sqrt(error) / (std::sqrt(norm) + 1e-30);
}

}  // namespace

void Compare::compute(Run& run) {
  const auto expected = run.input<float>(0);
  const View<float> output = run.output(std::span(expected.shape).last(expected.rank));
  std::copy_n(expected.data, expected.count(), output.data);
  const double difference = difference_of(expected, run.input<float>(1));
  const std::scoped_lock lock(differences_mutex);
  double& largest = largest_differences[run.scalar(2, Index{0})];
  largest = std::max(largest, difference);
}

double Compare::take_difference(Index block) {
  const std::scoped_lock lock(differences_mutex);
  const auto note = largest_differences.extract(block);
  return note ? note.mapped() : -1;
}

}  // namespace headwise::ort
