// Summaries of a run of values that merge with their neighbours. Merged, never subtracted, so
// nothing drifts and an evicted spike leaves no rounding behind.
#pragma once

#include <limits>

namespace paceline::detail {

// What a least-squares line needs. Sums are taken about the run's first value, which keeps them
// small however large the values are, and needs no division.
struct Moments {
  double count = 0;
  double origin = 0;
  double sum = 0;      // Of d = value - origin.
  double squares = 0;  // Of d * d.
  double ranked = 0;   // Of i * d, where i counts the values from 0.

  static Moments of(double value) { return {1, value, 0, 0, 0}; }

  void append(double value) {
    origin = count == 0 ? value : origin;
    const double d = value - origin;
    sum += d;
    squares += d * d;
    ranked += count * d;
    count += 1;
  }

  friend Moments merge(const Moments& a, const Moments& b) {
    if (a.count == 0) return b;
    if (b.count == 0) return a;
    const double shift = b.origin - a.origin, shifts = b.count * shift, b_sum = b.sum + shifts;
    return {a.count + b.count, a.origin, a.sum + b_sum,
            a.squares + (b.squares + shift * (b.sum + b_sum)),
            a.ranked + (b.ranked + shifts * (0.5 * (b.count - 1))) + a.count * b_sum};
  }
};

// The moments of the values up to a limit, and the values on either side of that limit. Those are
// enough to slide a quantile, so it needs no heaps.
struct TrimmedMoments {
  Moments kept;
  double highest_kept = -std::numeric_limits<double>::infinity();
  double ties = 0;  // How many values equal highest_kept.
  double lowest_dropped = std::numeric_limits<double>::infinity();

  bool holds_for(double limit) const { return highest_kept <= limit && limit < lowest_dropped; }

  friend TrimmedMoments merge(const TrimmedMoments& a, const TrimmedMoments& b) {
    const double highest = a.highest_kept > b.highest_kept ? a.highest_kept : b.highest_kept;
    return {merge(a.kept, b.kept), highest,
            (a.highest_kept == highest ? a.ties : 0) + (b.highest_kept == highest ? b.ties : 0),
            a.lowest_dropped < b.lowest_dropped ? a.lowest_dropped : b.lowest_dropped};
  }
};

// Summarisers say how values become a summary, and whether an earlier summary still holds.
struct KeepAll {
  using Summary = Moments;

  Summary of(double value) const { return Moments::of(value); }
  void append(Summary& summary, double value) const { summary.append(value); }
  bool holds(const Summary&) const { return true; }
};

struct KeepUpTo {
  using Summary = TrimmedMoments;
  double limit = std::numeric_limits<double>::max();

  Summary of(double value) const {
    Summary summary;
    append(summary, value);
    return summary;
  }

  void append(Summary& summary, double value) const {
    if (value <= limit) {
      summary.kept.append(value);
      const double highest = summary.highest_kept > value ? summary.highest_kept : value;
      summary.ties = (summary.highest_kept == highest ? summary.ties : 0) + (value == highest);
      summary.highest_kept = highest;
    } else {
      summary.lowest_dropped = summary.lowest_dropped < value ? summary.lowest_dropped : value;
    }
  }

  bool holds(const Summary& summary) const { return summary.holds_for(limit); }
};

}  // namespace paceline::detail
