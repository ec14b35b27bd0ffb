// What the detectors that need no tuning share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "paceline/state/archive.hpp"

namespace paceline::detail {

// Values are held within this, so that no sum of a run's values can overflow.
inline constexpr double kHuge = 1e290;

// The median size of a Gaussian's deviations, in standard deviations.
inline constexpr double kMedianDeviation = 0.6745;

inline double bounded(double value) { return std::min(std::max(value, -kHuge), kHuge); }

// For ranking: a value that is not finite is the highest.
inline double comparable(double value) { return std::isfinite(value) ? bounded(value) : kHuge; }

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

// Mann and Kendall's statistic, in standard errors: the pairs that fall less those that rise.
// Values within `tie` of each other do neither. Requires count > 1.
inline double fall_by_ranks(const double* values, std::size_t count, double tie = 0) {
  int balance = 0;
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t j = i + 1; j < count; ++j) {
      const double fall = values[i] - values[j];
      balance += (fall > tie) - (fall < -tie);
    }
  }
  const auto n = static_cast<double>(count);
  return balance / std::sqrt(n * (n - 1) * (2 * n + 5) / 18);
}

// A rate within this share of the highest so far counts as being at its peak.
inline constexpr double kNearPeak = 0.8;

// The least rise that matters, as a share of the fall since the start: the loss's deviation over
// its level, held between 1% and `most`. A noisy loss near 0 can grow many times over with no harm
// done.
inline double share_that_matters(double deviation, double level, double most) {
  return deviation >= most * std::abs(level) ? most : std::max(deviation / std::abs(level), 0.01);
}

// How far a loss may rise at a warm restart, beyond where it was at that rate before.
inline double restart_allowance(double level, double progress) {
  return 0.3 * std::max(std::abs(level), progress);
}

// Saves or loads the first `count` of `values`, which are at most `most`, each within `bound`.
inline void store_first(Archive& archive, std::string_view name, double* values, std::size_t& count,
                        std::size_t most, double bound = kHuge) {
  std::vector<double> some(values, values + count);
  archive.finite(name, some, most);
  if (!archive.loading()) return;
  const auto fits = [&](double value) { return std::abs(value) <= bound; };
  archive.require(std::all_of(some.begin(), some.end(), fits), name, "hold smaller numbers");
  std::copy(some.begin(), some.end(), values);
  count = some.size();
}

}  // namespace paceline::detail
