#include "schedule/cycles.hpp"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

constexpr std::size_t kMaxListed = 512;  // Enough for any growth from 1.07 up.
constexpr double kLastExactStep = 0x1p53;

// 10 + 10 * 1.1 is 21.000000000000004 in binary, and would miss the restart that is meant at 21.
double snapped_to_whole(double start) {
  const double whole = std::floor(start + 0.5);
  return std::fabs(start - whole) <= std::min(4e-15 * start, 1e-6) ? whole : start;
}

}  // namespace

Cycles::Cycles(double period, double growth, double pause)
    : period_(period),
      growth_(growth),
      pause_(pause),
      log_growth_(std::log1p(growth - 1)),
      whole_steps_(growth == 1 && std::floor(period + pause) == period + pause) {
  if (growth == 1 || start_of(kMaxListed) <= kLastExactStep) return;
  // Summed, because that is exact for whole numbers where the closed form is not.
  std::vector<double> starts{0};
  for (double sum = 0; sum <= kLastExactStep && starts.size() <= kMaxListed + 1; ++listed_) {
    sum += period * std::pow(growth, static_cast<double>(listed_)) + pause;
    starts.push_back(std::min(snapped_to_whole(sum), std::numeric_limits<double>::max()));
  }
  table_.emplace(std::move(starts));
}

double Cycles::start_of(double number) const {
  if (growth_ == 1) return snapped_to_whole(number * (period_ + pause_));
  // Each form of growth^number - 1 is used where it keeps its digits.
  const double exponent = number * log_growth_;
  const double grown = exponent < 1 ? std::expm1(exponent) : std::pow(growth_, number) - 1;
  return snapped_to_whole(period_ * (grown / (growth_ - 1)) + number * pause_);
}

double Cycles::estimate_number(double step) const {
  const double if_even = step / (period_ + pause_);
  if (growth_ == 1) return if_even;
  const double unit = period_ / (growth_ - 1);
  double number = std::min(if_even, std::log1p(step / unit) / log_growth_);
  // With pauses both guesses are too high, and Newton's method descends a convex curve safely.
  for (int round = 0; pause_ > 0 && round < 64; ++round) {
    const double grown = unit * std::expm1(number * log_growth_);
    const double move = (grown + number * pause_ - step) / ((grown + unit) * log_growth_ + pause_);
    if (!(move > 0)) break;
    number -= move;
    if (move < 0.01) break;
  }
  return number;
}

Cycle Cycles::solve(double step) const {
  const double number = std::floor(estimate_number(step));
  if (whole_steps_) {
    const double length = period_ + pause_, start = number * length;
    if (start <= step && step < start + length) return {number, start, start + length};
  }
  // A rounded logarithm or quotient can be one off, just where a restart is.
  Cycle cycle{number, start_of(number), start_of(number + 1)};
  for (int round = 0; round < 8; ++round) {
    if (step < cycle.start) {
      cycle = {cycle.number - 1, start_of(cycle.number - 1), cycle.start};
    } else if (step >= cycle.end) {
      cycle = {cycle.number + 1, cycle.end, start_of(cycle.number + 2)};
    } else {
      return {cycle.number, cycle.start, std::min(cycle.end, std::numeric_limits<double>::max())};
    }
  }
  // Cycles here are shorter than the gap between two doubles, so each step starts one.
  return {number, step, std::nextafter(step, kInfinity)};
}

}  // namespace paceline
