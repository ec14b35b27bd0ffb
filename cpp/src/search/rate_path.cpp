#include "paceline/search/rate_path.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace paceline {
namespace {

// More knots than a search adds for one decision, such as to step back and climb on.
constexpr std::size_t kSpareKnots = 8;

// A knot is redundant if the slope of log(rate) changes so little there that it is only rounding.
constexpr double kSlopeTolerance = 1e-9;

// A stored path with a knot after this step is damaged.
constexpr double kLatestStep = 1e30;

}  // namespace

void RatePath::add(double step, double rate) {
  rate = std::clamp(rate, kLowestRate, kHighestRate);
  if (!steps_.empty() && step == steps_.back() && rate == rates_.back()) return;
  if (is_last_knot_redundant(step, rate)) drop_last_knot();
  steps_.push_back(step);
  rates_.push_back(rate);
}

void RatePath::cut_at(double step) {
  const double rate = rate_at(step);
  while (!steps_.empty() && steps_.back() > step) drop_last_knot();
  add(step, rate);
}

Schedule RatePath::schedule() const {
  std::vector<Knot> knots;
  for (std::size_t i = 0; i < steps_.size(); ++i) knots.push_back({steps_[i], rates_[i]});
  return piecewise(std::move(knots), Shape::geometric);
}

bool RatePath::is_nearly_full() const { return steps_.size() + kSpareKnots > kMaxSize; }

// It is redundant if the slope of log(rate) is the same on both sides of it, or if it is the middle
// one of three knots on one step.
bool RatePath::is_last_knot_redundant(double step, double rate) const {
  const std::size_t size = steps_.size();
  if (size < 2) return false;
  const double length_before = steps_.back() - steps_[size - 2];
  const double length_after = step - steps_.back();
  const double rise_before = std::log(rates_.back() / rates_[size - 2]);
  const double rise_after = std::log(rate / rates_.back());
  // The two slopes are compared without a division, since either length may be 0.
  const double difference = rise_before * length_after - rise_after * length_before;
  return std::abs(difference) <= kSlopeTolerance * std::min(length_before, length_after);
}

void RatePath::drop_last_knot() {
  steps_.pop_back();
  rates_.pop_back();
}

void RatePath::store(Archive& archive) {
  archive.finite("steps", steps_, kMaxSize);
  archive.finite("rates", rates_, kMaxSize);

  const bool steps_are_valid = !steps_.empty() && steps_.front() >= 0 &&
                               steps_.back() <= kLatestStep &&
                               std::is_sorted(steps_.begin(), steps_.end());
  archive.require(steps_are_valid, "steps", "be in order");

  const auto is_in_range = [](double rate) { return rate >= kLowestRate && rate <= kHighestRate; };
  const bool rates_are_valid =
      rates_.size() == steps_.size() && std::all_of(rates_.begin(), rates_.end(), is_in_range);
  archive.require(rates_are_valid, "rates", "give a positive rate for each step");
}

}  // namespace paceline
