// What the detectors that need no tuning share.
#pragma once

#include <algorithm>
#include <cstddef>

namespace paceline::detail {

// Values are held within this, so that no sum of a run's values can overflow.
inline constexpr double kHuge = 1e290;

// The median size of a Gaussian's deviations, in standard deviations.
inline constexpr double kMedianDeviation = 0.6745;

inline double bounded(double value) { return std::min(std::max(value, -kHuge), kHuge); }

inline double median_of_three(double a, double b, double c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

// The value that `rank` others precede when they are sorted. Reorders them.
inline double ranked(double* values, std::size_t count, std::size_t rank) {
  std::nth_element(values, values + rank, values + count);
  return values[rank];
}

// The higher middle value of an even count. Reorders them. Requires count > 0.
inline double median(double* values, std::size_t count) { return ranked(values, count, count / 2); }

}  // namespace paceline::detail
