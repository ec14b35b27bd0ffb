#include "paceline/plateau/counts.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "arguments.hpp"
#include "paceline/plateau/line_fit.hpp"

namespace paceline {
namespace {

using detail::LineFit;
using detail::Moments;
using detail::Walk;

void check_series(const std::vector<double>& series) {
  std::size_t finite = 0;
  for (const double value : series) finite += value - value == 0;  // No early exit: it vectorises.
  for (std::size_t i = 0; finite < series.size(); ++i) {
    if (!std::isfinite(series[i])) {
      refuse("time_series[" + std::to_string(i) + "]", "be finite", series[i]);
    }
  }
}

// The length of the longest undecided suffix, when only values up to `limit` are fitted.
std::size_t longest_undecided(const std::vector<double>& series, double z_squared, double limit) {
  // Summing is cheap and fitting is not. So one pass leaves a mark every kStride values, and the
  // strides are then fitted from the longest suffixes down, until one holds the answer.
  constexpr std::size_t kStride = 32;
  const std::size_t size = series.size();
  const auto extend = [&](Moments& moments, std::size_t length) {
    if (series[size - length] <= limit) moments.append(series[size - length]);
  };
  std::vector<Moments> marks;
  marks.reserve(size / kStride + 1);
  Moments moments;
  for (std::size_t done = 0; done < size; done += kStride) {
    marks.push_back(Moments(moments));
    const std::size_t end = std::min(done + kStride, size);
    for (std::size_t length = done + 1; length <= end; ++length) extend(moments, length);
  }
  for (std::size_t stride = marks.size(); stride-- > 0;) {
    const std::size_t done = stride * kStride, end = std::min(done + kStride, size);
    std::array<Moments, kStride> suffixes;
    Moments suffix = marks[stride];
    for (std::size_t i = 0; i < end - done; ++i) {
      extend(suffix, done + i + 1);
      suffixes[i] = suffix;
    }
    for (std::size_t i = end - done; i-- > 0 && suffixes[i].count >= 3;) {
      const LineFit fit(suffixes[i].count);
      if (!fit.rises(suffixes[i], Walk::from_first, z_squared)) return done + i + 1;
    }
  }
  return 0;
}

}  // namespace

std::size_t count_steps_without_decrease(const std::vector<double>& series, double probability) {
  const double z_squared = detail::squared_z("probability_of_decrease", probability);
  check_series(series);
  return longest_undecided(series, z_squared, HUGE_VAL);
}

std::size_t count_steps_without_decrease_robust(const std::vector<double>& series,
                                                double probability, double quantile_discard) {
  const double z_squared = detail::squared_z("probability_of_decrease", probability);
  checked_within("quantile_discard", quantile_discard, 0, 1);
  check_series(series);
  if (series.empty()) return 0;
  std::vector<double> sorted = series;
  const double kept = detail::kept_count(static_cast<double>(series.size()), quantile_discard);
  const auto limit = sorted.begin() + static_cast<std::ptrdiff_t>(kept - 1);
  std::nth_element(sorted.begin(), limit, sorted.end());
  return longest_undecided(series, z_squared, *limit);
}

double probability_that_sequence_is_increasing(const std::vector<double>& series) {
  if (series.size() < 3) {
    refuse("time_series", "hold at least 3 values", std::to_string(series.size()));
  }
  check_series(series);
  Moments moments;
  for (const double value : series) moments.append(value);
  return LineFit(moments.count).probability_of_rise(moments, Walk::from_first);
}

}  // namespace paceline
