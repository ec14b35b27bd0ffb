// Summaries of a run of values that merge with their neighbours. Merged, never subtracted, so
// nothing drifts and an evicted spike leaves no rounding behind.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace paceline::detail {

// What a least-squares line needs. Sums are taken about one of the run's values, which keeps them
// small however large the values are, and needs no division.
struct Moments {
  double count = 0;
  double origin = 0;
  double sum = 0;      // Of d = value - origin.
  double squares = 0;  // Of d * d.
  double ranked = 0;   // Of i * d, where i counts the values from 0.

  bool empty() const { return count < 1; }  // One branch, where `== 0` takes two.

  void append(double value) {
    const double rank = count;
    ranked += rank * include(value);
  }

  void prepend(double value) {
    ranked += sum;  // Every value moves up one rank.
    include(value);
  }

  friend Moments merge(const Moments& a, const Moments& b) {
    if (a.empty()) return b;
    if (b.empty()) return a;
    return join(a, b);
  }

  // The same without a branch. Requires that `a` is not empty, and that `b`, if it is, is new.
  friend Moments join(const Moments& a, const Moments& b) {
    const double shift = b.origin - a.origin, shifts = b.count * shift, b_sum = b.sum + shifts;
    return {a.count + b.count, a.origin, a.sum + b_sum,
            a.squares + (b.squares + shift * (b.sum + b_sum)),
            a.ranked + (b.ranked + shifts * (0.5 * (b.count - 1))) + a.count * b_sum};
  }

 private:
  double include(double value) {
    if (empty()) origin = value;
    const double d = value - origin;
    sum += d;
    squares += d * d;
    count += 1;
    return d;
  }
};

// Several Moments with an array for each field, so that a loop over them vectorises.
template <std::size_t N>
struct MomentsColumns {
  double count[N], origin[N], sum[N], squares[N], ranked[N];

  Moments operator[](std::size_t i) const {
    return {count[i], origin[i], sum[i], squares[i], ranked[i]};
  }

  void set(std::size_t i, const Moments& moments) {
    count[i] = moments.count;
    origin[i] = moments.origin;
    sum[i] = moments.sum;
    squares[i] = moments.squares;
    ranked[i] = moments.ranked;
  }
};

// The moments of the values up to a limit, and the values on either side of that limit. Those are
// enough to slide a quantile, so it needs no heaps.
struct TrimmedMoments {
  Moments kept;
  double highest_kept = -std::numeric_limits<double>::infinity();
  std::int64_t ties = 0;  // How many values equal highest_kept. Whole, so that it needs no branch.
  double lowest_dropped = std::numeric_limits<double>::infinity();

  friend TrimmedMoments merge(const TrimmedMoments& a, const TrimmedMoments& b) {
    return {
        merge(a.kept, b.kept), a.highest_kept > b.highest_kept ? a.highest_kept : b.highest_kept,
        a.ties * (a.highest_kept >= b.highest_kept) + b.ties * (b.highest_kept >= a.highest_kept),
        a.lowest_dropped < b.lowest_dropped ? a.lowest_dropped : b.lowest_dropped};
  }
};

// Summarisers say how a value joins a summary, and whether an earlier summary still holds.
struct KeepAll {
  using Summary = Moments;
  static constexpr bool kIsFixed = true;

  void append(Summary& summary, double value) const { summary.append(value); }
  void prepend(Summary& summary, double value) const { summary.prepend(value); }
  bool holds(const Summary&) const { return true; }
};

struct KeepUpTo {
  using Summary = TrimmedMoments;
  static constexpr bool kIsFixed = false;
  double limit = std::numeric_limits<double>::max();

  void append(Summary& summary, double value) const {
    if (keeps(summary, value)) summary.kept.append(value);
  }

  void prepend(Summary& summary, double value) const {
    if (keeps(summary, value)) summary.kept.prepend(value);
  }

  bool holds(const Summary& summary) const {
    return (summary.highest_kept <= limit) & (limit < summary.lowest_dropped);
  }

 private:
  bool keeps(Summary& summary, double value) const {
    if (value > limit) {
      summary.lowest_dropped = std::min(summary.lowest_dropped, value);
      return false;
    }
    summary.ties = summary.ties * (value <= summary.highest_kept) + (value >= summary.highest_kept);
    summary.highest_kept = std::max(summary.highest_kept, value);
    return true;
  }
};

}  // namespace paceline::detail
