// The stretch between two knots: every interpolation formula in the library.
#pragma once

#include <cmath>

#include "paceline/schedule/schedule.hpp"

namespace paceline {

// (1 - cos(pi * near)) / 2 for `near` in [0, 1/2], within 5e-16 of its size, and exact at both
// ends. Only additions and multiplications, so scalar and vector code give the same bits.
inline double cosine_foot(double near) {
  // A Chebyshev fit of sin(pi u / 2)^2 / u^2 in u^2, for u up to 1/2.
  const double v = near * near, v2 = v * v, v4 = v2 * v2;
  const double low = (2.4674011002723395 - 2.029356063208368 * v) +
                     (0.6676313844259402 - 0.11766531513607885 * v) * v2;
  const double high = (0.012903445012937696 - 0.000964781326239933 * v) +
                      (5.2291431841632926e-05 - 2.083196731363474e-06 * v) * v2;
  return v * (low + high * v4);
}

// The same for a share in [0, 1], with no branch.
inline double cosine_ease(double share) {
  const double rest = 1 - share;
  const double eased = cosine_foot(share < rest ? share : rest);
  return share > 0.5 ? 1 - eased : eased;  // Not the test above, or GCC evaluates the fit twice.
}

class Segment {
 public:
  Segment(Knot from, Knot to, Shape shape)
      : shape_(from.value == to.value ? Shape::hold : shape),
        start_(from.step),
        first_(from.value) {
    // Values are measured from the end that is nearer 0, so small rates keep all their digits.
    const bool from_start = shape == Shape::geometric ||
                            (shape != Shape::sqrt && std::fabs(from.value) < std::fabs(to.value));
    const Knot near = from_start ? from : to, far = from_start ? to : from;
    anchor_ = near.step;
    span_ = far.step - near.step;
    base_ = near.value;
    range_ = shape == Shape::geometric ? far.value / near.value : far.value - near.value;
    // Rounding must not carry a value past the far knot.
    if (shape != Shape::geometric &&
        (range_ > 0 ? base_ + range_ > far.value : base_ + range_ < far.value)) {
      range_ = std::nextafter(range_, 0.0);
    }
  }

  static Segment flat(double value) { return {{0, value}, {1, value}, Shape::hold}; }

  Shape shape() const { return shape_; }

  // Requires a step from the first knot on. Past the second knot, a fall holds its last value.
  template <Shape kShape>
  double shaped_at(double step) const {
    if constexpr (kShape == Shape::hold) return first_;
    const double distance = (step - anchor_) / span_;
    const double share = 0.5 * (distance + std::fabs(distance));  // max(distance, 0), unbranched.
    double value;
    if constexpr (kShape == Shape::geometric) {
      value = base_ * std::pow(range_, share);
    } else if constexpr (kShape == Shape::sqrt) {
      value = base_ + range_ * (1 - std::sqrt((start_ - step) / span_));
    } else {
      value = base_ + range_ * (kShape == Shape::cosine ? cosine_ease(share) : share);
    }
    return step == start_ ? first_ : value;
  }

  // The bits of shaped_at<Shape::cosine>. One lookup waits on its chain of dependent operations,
  // and branches, which a run's steps predict well, take a quarter of them out of it.
  double cosine_at(double step) const {
    if (step == start_) return first_;
    const double share = (step - anchor_) / span_;
    if (share > 0.5) return base_ + range_ * (1 - cosine_foot(1 - share));
    return base_ + range_ * (share > 0 ? cosine_foot(share) : 0.0);
  }

  double at(double step) const {
    if (shape_ == Shape::cosine) return cosine_at(step);
    if (shape_ == Shape::linear) return shaped_at<Shape::linear>(step);
    if (shape_ == Shape::hold) return shaped_at<Shape::hold>(step);
    return shape_ == Shape::sqrt ? shaped_at<Shape::sqrt>(step) : shaped_at<Shape::geometric>(step);
  }

 private:
  Shape shape_;
  double start_, first_;
  double anchor_, span_, base_, range_;
};

}  // namespace paceline
