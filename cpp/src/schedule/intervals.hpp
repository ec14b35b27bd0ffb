// Finds which of a sorted list of intervals holds a step: O(1) when they are spread as expected,
// and O(log n) however they are spread.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

#include "schedule/node.hpp"

namespace paceline {

// Buckets map the steps from `first` to `last` onto 0..most, and never fall as the step grows. That
// alone makes a search right, whatever the rounding. These suit knots.
class EvenBuckets {
 public:
  EvenBuckets(double first = 0, double last = 0, std::size_t most = 0)
      : first_(first),
        most_(static_cast<double>(most)),
        scale_(last > first ? most_ / (last - first) : 0) {}

  std::size_t operator()(double step) const {
    const double place = (step - first_) * scale_;
    return static_cast<std::uint32_t>(std::min(place > 0 ? place : 0, most_));
  }

 private:
  double first_, most_, scale_;
};

// These suit growing cycles: the bits of a double that is not negative grow like its logarithm.
class GeometricBuckets {
 public:
  GeometricBuckets(double first = 0, double last = 0, std::size_t most = 0)
      : first_(bits_of(first)), extent_(bits_of(last) - first_) {
    while (static_cast<std::uint64_t>(extent_ >> shift_) > most) ++shift_;
  }

  std::size_t operator()(double step) const {
    const std::int64_t place = std::clamp<std::int64_t>(bits_of(step) - first_, 0, extent_);
    return static_cast<std::size_t>(place >> shift_);
  }

 private:
  static std::int64_t bits_of(double step) {
    std::int64_t bits;
    std::memcpy(&bits, &step, sizeof bits);
    return bits & std::numeric_limits<std::int64_t>::max();  // -0 is 0.
  }

  std::int64_t first_, extent_;
  int shift_ = 0;
};

template <class Buckets>
class Intervals {
 public:
  // Requires sorted starts, the first at or below every step. The last interval has no end.
  explicit Intervals(std::vector<double> starts) : bounds_(std::move(starts)) {
    const std::size_t size = bounds_.size();
    const double first = bounds_[size > 1 ? 1 : 0], last = bounds_.back();
    buckets_ = Buckets(first, last, 2 * size);
    // below_[b] counts the starts, after the first, that lie in buckets before b.
    below_.assign(2 * size + 2, 0);
    for (std::size_t i = 1; i < size; ++i) ++below_[buckets_(bounds_[i]) + 1];
    for (std::size_t b = 1; b < below_.size(); ++b) below_[b] += below_[b - 1];
    bounds_.push_back(kInfinity);
  }

  // The last interval that starts at or before `step`.
  std::size_t find(double step) const {
    // A run asks for one step after another. Branching on that lets the arithmetic start at once.
    const std::size_t latest = latest_.load(std::memory_order_relaxed);
    if (step >= start(latest) && step < end(latest)) return latest;
    const std::size_t found = search(step);
    latest_.store(found, std::memory_order_relaxed);
    return found;
  }

  double start(std::size_t interval) const { return bounds_[interval]; }
  double end(std::size_t interval) const { return bounds_[interval + 1]; }

 private:
  std::size_t search(double step) const {
    const std::size_t b = buckets_(step);
    const std::size_t first = below_[b], last = below_[b + 1];
    const double* const ends = bounds_.data() + 1;
    if (step < ends[first]) return first;
    if (last - first <= 1) return last;
    return static_cast<std::size_t>(std::upper_bound(ends + first, ends + last, step) - ends);
  }

  std::vector<double> bounds_;
  std::vector<std::uint32_t> below_;
  Buckets buckets_;
  mutable std::atomic<std::size_t> latest_{0};  // Only a guess, so threads may share it.
};

}  // namespace paceline
