// Finds which of a sorted list of intervals holds a step: O(1) when they are spread as expected,
// and O(log n) however they are spread.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "schedule/node.hpp"

namespace paceline {

// The spacing that the buckets suit: knots tend to be even, and growing cycles are geometric.
enum class Spacing { even, geometric };

template <Spacing kSpacing>
class Intervals {
 public:
  // Requires sorted starts, the first at or below every step. The last interval has no end.
  explicit Intervals(std::vector<double> starts) : bounds_(std::move(starts)) {
    const std::size_t size = bounds_.size();
    origin_ = key(bounds_[size > 1 ? 1 : 0]);
    const double extent = key(bounds_.back()) - origin_;
    last_bucket_ = static_cast<double>(2 * size);
    scale_ = extent > 0 ? last_bucket_ / extent : 0;
    // below_[b] counts the starts, after the first, that lie in buckets before b.
    below_.assign(2 * size + 2, 0);
    for (std::size_t i = 1; i < size; ++i) ++below_[bucket(bounds_[i]) + 1];
    for (std::size_t b = 1; b < below_.size(); ++b) below_[b] += below_[b - 1];
    bounds_.push_back(kInfinity);
  }

  // The last interval that starts at or before `step`.
  std::size_t find(double step) const {
    const std::size_t b = bucket(step);
    const std::size_t first = below_[b], last = below_[b + 1];
    const double* const ends = bounds_.data() + 1;
    if (last - first <= 1) return first + (ends[first] <= step);
    return static_cast<std::size_t>(std::upper_bound(ends + first, ends + last, step) - ends);
  }

  double start(std::size_t interval) const { return bounds_[interval]; }
  double end(std::size_t interval) const { return bounds_[interval + 1]; }

 private:
  static double key(double step) {
    if constexpr (kSpacing == Spacing::even) return step;
    std::int64_t bits;  // Those of a positive double grow like its logarithm.
    std::memcpy(&bits, &step, sizeof bits);
    return static_cast<double>(bits);
  }

  // Never falls as the step grows. That alone makes find() right, whatever the rounding.
  std::size_t bucket(double step) const {
    const double place = (key(step) - origin_) * scale_;
    return static_cast<std::uint32_t>(std::min(place > 0 ? place : 0, last_bucket_));
  }

  std::vector<double> bounds_;
  std::vector<std::uint32_t> below_;
  double origin_, scale_, last_bucket_;
};

}  // namespace paceline
