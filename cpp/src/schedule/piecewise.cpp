#include <algorithm>

#include "arguments.hpp"
#include "schedule/intervals.hpp"
#include "schedule/kernels.hpp"

namespace paceline {
namespace {

std::string knot_text(Knot knot) {
  return "(" + number_text(knot.step) + ", " + number_text(knot.value) + ")";
}

void check_segment(Knot from, Knot to, Shape shape) {
  const auto refuse_pair = [&](const char* what, const char* rule) {
    refuse(what, rule, knot_text(from) + " then " + knot_text(to));
  };
  if (to.step < from.step) refuse_pair("piecewise: points", "be in order of step");
  const bool one_sign = (from.value > 0 && to.value > 0) || (from.value < 0 && to.value < 0);
  if (shape == Shape::geometric && !one_sign) {
    refuse_pair("piecewise: a geometric segment", "not touch or cross 0");
  }
  const double range = shape == Shape::geometric ? to.value / from.value : to.value - from.value;
  if (!std::isfinite(to.step - from.step) || (shape != Shape::hold && !std::isfinite(range)) ||
      (shape == Shape::geometric && !std::isnormal(range))) {
    refuse_pair("piecewise: neighbouring points", "be within floating-point range of each other");
  }
}

std::vector<double> starts_of(const std::vector<Knot>& points) {
  std::vector<double> starts{-kInfinity};
  for (const Knot& knot : points) starts.push_back(knot.step);
  return starts;
}

class Piecewise final : public Node {
 public:
  Piecewise(std::vector<Knot> points, std::vector<Shape> shapes)
      : points_(std::move(points)), shapes_(std::move(shapes)), intervals_(starts_of(points_)) {
    count_knots(points_.size());
    segments_.reserve(points_.size() + 1);
    segments_.push_back(Segment::flat(points_.front().value));
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      segments_.emplace_back(points_[i], points_[i + 1], shapes_[i]);
    }
    segments_.push_back(Segment::flat(points_.back().value));
  }

  double at(double step) const override { return segments_[intervals_.find(step)].at(step); }

  void fill(const double* steps, double* out, std::size_t count, double*) const override {
    for (std::size_t i = 0; i < count;) {
      const std::size_t k = intervals_.find(steps[i]);
      i += fill_run(segments_[k], intervals_.start(k), intervals_.end(k), steps + i, out + i,
                    count - i);
    }
  }

  bool is_always_finite() const override { return true; }  // Values stay between their knots.

  void write(std::string& text) const override {
    text += "piecewise([";
    for (std::size_t i = 0; i < points_.size(); ++i)
      text += (i ? ", " : "") + knot_text(points_[i]);
    text += ']';
    if (std::adjacent_find(shapes_.begin(), shapes_.end(), std::not_equal_to{}) != shapes_.end()) {
      for (std::size_t i = 0; i < shapes_.size(); ++i) {
        text += (i ? ", " : ", shape=[") + quoted_text(name_of(shapes_[i]));
      }
      text += ']';
    } else if (!shapes_.empty() && shapes_[0] != Shape::linear) {
      text += ", shape=" + quoted_text(name_of(shapes_[0]));
    }
    text += ')';
  }

 private:
  std::vector<Knot> points_;
  std::vector<Shape> shapes_;
  Intervals<EvenBuckets> intervals_;
  std::vector<Segment> segments_;  // One per interval, the two flat ends included.
};

}  // namespace

Schedule piecewise(std::vector<Knot> points, Shape shape) {
  std::vector<Shape> shapes(points.empty() ? 0 : points.size() - 1, shape);
  return piecewise(std::move(points), std::move(shapes));
}

Schedule piecewise(std::vector<Knot> points, std::vector<Shape> shapes) {
  if (points.empty()) refuse("piecewise: points", "hold at least one knot", "none");
  if (shapes.size() != points.size() - 1) {
    refuse("piecewise: shape",
           "be one name, or one for each of the " + std::to_string(points.size() - 1) + " segments",
           std::to_string(shapes.size()) + " names");
  }
  for (std::size_t i = 0; i < points.size(); ++i) {
    points[i] = {checked_finite("piecewise: each step in points", points[i].step),
                 checked_finite("piecewise: each value in points", points[i].value)};
    if (i > 0) check_segment(points[i - 1], points[i], shapes[i - 1]);
  }
  return make_schedule<Piecewise>(std::move(points), std::move(shapes));
}

}  // namespace paceline
