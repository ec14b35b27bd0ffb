#include "paceline/plateau/counts.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "arguments.hpp"
#include "paceline/plateau/line_fit.hpp"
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
  // Summing is cheap and fitting is not. So one pass leaves a mark every kStride values, and the
  // strides are then fitted from the longest suffixes down, until one holds the answer.
  constexpr std::size_t kStride = 32;
  if (size < 3) return 0;
  const double newest = values[size - 1];
  const auto extend = [&](Moments& suffix, std::size_t length) {
    const double d = values[size - length] - newest;  // append(), with its origin known.
    suffix = {suffix.count + 1, newest, suffix.sum + d, suffix.squares + d * d,
              suffix.ranked + suffix.count * d};
  };
  std::vector<Moments> marks((size + kStride - 1) / kStride);
  for (std::size_t stride = 1; stride < marks.size(); ++stride) {
    Moments suffix = marks[stride - 1];
    for (std::size_t i = 1; i <= kStride; ++i) extend(suffix, (stride - 1) * kStride + i);
    marks[stride] = suffix;
  }
  for (std::size_t stride = marks.size(); stride-- > 0;) {
    const std::size_t done = stride * kStride, width = std::min(kStride, size - done);
    // An array for each sum, and doubles for the verdicts, so that the fits vectorise.
    std::array<double, kStride> counts, sums, squares, ranked, undecided;
    Moments suffix = marks[stride];
    for (std::size_t i = 0; i < width; ++i) {
      extend(suffix, done + i + 1);
      std::tie(counts[i], sums[i], squares[i], ranked[i]) =
          std::tie(suffix.count, suffix.sum, suffix.squares, suffix.ranked);
    }
    for (std::size_t i = 0; i < width; ++i) {
      const Moments moments{counts[i], newest, sums[i], squares[i], ranked[i]};
      undecided[i] = LineFit(counts[i]).rises(moments, Walk::from_first, z_squared) ? 0 : counts[i];
    }
    for (std::size_t i = width; i-- > 0;) {
      if (undecided[i] >= 3) return done + i + 1;
    }
  }
  return 0;
}

// The value that would stand at `rank` if they were sorted. On noise, std::nth_element spends its
// time on mispredicted branches, so the first rounds partition without any.
double value_at_rank(std::vector<double> values, std::size_t rank) {
  double *first = values.data(), *last = first + values.size(), *const wanted = first + rank;
  for (int round = 0; round < 16 && last - first > 8; ++round) {
    const double a = *first, b = first[(last - first) / 2], c = last[-1];
    const double pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    double* split = first;
    for (double* place = first; place < last; ++place) {
      const double value = *place;
      *place = *split;
      *split = value;
      split += value < pivot;
    }
    if (split == first) break;  // Ties.
    (wanted < split ? last : first) = split;
  }
  std::nth_element(first, wanted, last);
  return *wanted;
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
