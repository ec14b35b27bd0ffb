// dlib's statistic in closed form: a least-squares line with a ridge of 1e-6 on its slope and its
// intercept, and the normal probability that the slope is positive.
#pragma once

#include "paceline/stats/moments.hpp"

namespace paceline::detail {

// Where x is 0. The ridge pulls the line to 0 there, so the two ways differ slightly.
enum class Walk { from_first, from_last };

// The part of the fit that depends on the number of values alone. Requires at least 3.
//
// With m the mean, the ridge on the intercept adds `pull_` * (m - slope * centre_)^2 to the cost.
// So slope = lean / stiffness_, and the least cost is total - slope * lean.
class LineFit {
 public:
  explicit LineFit(double count)
      : count_(count),
        per_value_(1 / count),
        centre_(0.5 * (count - 1)),
        pull_(kRidge * (1 - kRidge * per_value_ * (1 - kRidge * per_value_))),  // nr / (n + r)
        spread_((count * count - 1) * count * (1.0 / 12)),
        stiffness_(spread_ + kRidge + pull_ * centre_ * centre_),
        compliance_(1 / stiffness_) {}

  double count() const { return count_; }

  // Whether the line rises along the walk by more than z standard errors, for z > 0.
  // Overflow makes it false, as it makes dlib's probability one half.
  bool rises(const Moments& moments, Walk walk, double z_squared) const {
    const Line line = fit(moments, walk);
    if (!(line.slope > 0)) return false;
    const double evidence = line.slope * line.slope * ((count_ - 2) * spread_);
    return evidence > z_squared * line.cost || line.cost <= 0;  // No error: the sign decides.
  }

  double probability_of_rise(const Moments& moments, Walk walk) const;

 private:
  static constexpr double kRidge = 1e-6;

  struct Line {
    double slope, cost;
  };

  Line fit(const Moments& moments, Walk walk) const {
    const double offset = moments.sum * per_value_, mean = moments.origin + offset;
    const double co_moment = moments.ranked - centre_ * moments.sum;
    const double lean =
        (walk == Walk::from_first ? co_moment : -co_moment) + pull_ * centre_ * mean;
    const double total = (moments.squares - moments.sum * offset) + pull_ * mean * mean;
    const double slope = lean * compliance_;
    return {slope, total - slope * lean};
  }

  double count_, per_value_, centre_, pull_, spread_, stiffness_, compliance_;
};

// z * z, where the normal distribution is below z with probability `confidence`.
// Refuses, as `what`, a confidence that is not strictly between 0.5 and 1.
double squared_z(const char* what, double confidence);

// How many of the lowest of `count` values the robust test keeps, before ties. Requires count > 0.
double kept_count(double count, double trim);

}  // namespace paceline::detail
