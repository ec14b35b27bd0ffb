#include "paceline/stats/counts.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "arguments.hpp"
#include "paceline/stats/line_fit.hpp"
#include "stats/select.hpp"
#include "vectorised.hpp"

namespace paceline {
namespace {

using detail::LineFit;
using detail::Moments;
using detail::Walk;

void check_series(const std::vector<double>& series) {
  const std::size_t finite = vectorised([&] {
    std::size_t count = 0;
    for (const double value : series) count += value - value == 0;
    return count;
  });
  for (std::size_t i = 0; finite < series.size(); ++i) {
    if (!std::isfinite(series[i])) {
      refuse("time_series[" + std::to_string(i) + "]", "be finite", series[i]);
    }
  }
}

// The length of the longest undecided suffix of `values`.
std::size_t longest_undecided(const double* values, std::size_t size, double z_squared) {
  if (size < 3) return 0;
  // The moments of each suffix, about the newest value. An array for each sum lets the fits
  // vectorise.
  const std::unique_ptr<double[]> memory(new double[4 * size]);
  double *const counts = memory.get(), *const sums = counts + size;
  double *const squares = sums + size, *const ranked = squares + size;
  Moments suffix{0, values[size - 1]};
  for (std::size_t i = 0; i < size; ++i) {
    const double d = values[size - 1 - i] - suffix.origin;
    ranked[i] = suffix.ranked += suffix.count * d;
    counts[i] = suffix.count += 1;
    sums[i] = suffix.sum += d;
    squares[i] = suffix.squares += d * d;
  }
  // Fitting costs more than summing, so it starts from the longest suffixes, a few at a time.
  constexpr std::size_t kStride = 32;
  for (std::size_t end = size; end > 2;) {
    const std::size_t first = end - std::min(kStride, end - 2);
    const auto falls = [&](std::size_t i) {
      const Moments moments{counts[i], suffix.origin, sums[i], squares[i], ranked[i]};
      return LineFit(counts[i]).rises(moments, Walk::from_first, z_squared);
    };
    std::size_t falling = 0;  // Counted first, since a loop with an early exit does not vectorise.
    for (std::size_t i = first; i < end; ++i) falling += falls(i);
    for (std::size_t i = end; falling < end - first && i-- > first;) {
      if (!falls(i)) return i + 1;
    }
    end = first;
  }
  return 0;
}

}  // namespace

std::size_t count_steps_without_decrease(const std::vector<double>& series, double probability) {
  const double z_squared = detail::squared_z("probability_of_decrease", probability);
  check_series(series);
  return vectorised([&] { return longest_undecided(series.data(), series.size(), z_squared); });
}

std::size_t count_steps_without_decrease_robust(const std::vector<double>& series,
                                                double probability, double quantile_discard) {
  const double z_squared = detail::squared_z("probability_of_decrease", probability);
  checked_within("quantile_discard", quantile_discard, 0, 1);
  check_series(series);
  if (series.empty()) return 0;
  const double must_keep = detail::kept_count(static_cast<double>(series.size()), quantile_discard);
  const double limit = value_at_rank(series, static_cast<std::size_t>(must_keep) - 1);
  std::vector<double> kept(series.size());
  std::size_t size = 0;
  for (const double value : series) {
    kept[size] = value;
    size += value <= limit;
  }
  const std::size_t longest =
      vectorised([&] { return longest_undecided(kept.data(), size, z_squared); });
  if (longest == 0) return 0;
  // Dropped values count towards the length, up to the nearest kept value that is not in the fit.
  std::size_t start = 0;
  for (std::size_t older = size - longest; older > 0; ++start) older -= series[start] <= limit;
  return series.size() - start;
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
