#pragma once

#include <array>
#include <cstddef>

namespace paceline::detail {

// How values lie round a line fitted to them.
struct Scatter {
  double squares = 0;   // Of the residuals.
  double products = 0;  // Of each residual and the one before it.
};

// Running sums of up to N values, which fit a line to any stretch of them in O(1). Sums are
// subtracted, so a fit is rough: its scatter may be off by 1e-11 of squares().
template <std::size_t N>
class Outline {
 public:
  void clear() { count_ = 0; }

  // Requires that the values which it has seen since clear() are still the first ones.
  void extend(const double* values, std::size_t count) {
    for (; count_ < count; ++count_) {
      const Sums& last = sums_[count_];
      const double d = values[count_] - values[0], step = d - last.value;
      sums_[count_ + 1] = {d, last.sum + d, last.ranked + static_cast<double>(count_) * d,
                           last.squares + d * d, last.steps + step * step};
    }
  }

  std::size_t count() const { return count_; }
  double squares() const { return sums_[count_].squares; }  // Of all, about the first.

  // The least-squares fall per value.
  double pace(std::size_t begin, std::size_t end) const {
    const Sums &from = sums_[begin], &to = sums_[end];
    const double centre = 0.5 * static_cast<double>(begin + end - 1);
    return (centre * (to.sum - from.sum) - (to.ranked - from.ranked)) / spread(end - begin);
  }

  void add_scatter(std::size_t begin, std::size_t end, Scatter& scatter) const {
    const Sums &from = sums_[begin], &first = sums_[begin + 1], &last = sums_[end];
    const auto n = static_cast<double>(end - begin);
    const double fall = pace(begin, end), mean = (last.sum - from.sum) / n;
    const double squares =
        last.squares - from.squares - n * mean * mean - fall * fall * spread(end - begin);
    // Twice the product of two neighbours is their squares less the square of their difference.
    const double head = first.value - mean - 0.5 * (n - 1) * fall;
    const double tail = last.value - mean + 0.5 * (n - 1) * fall;
    const double differences =
        last.steps - first.steps + fall * (2 * (last.value - first.value) + (n - 1) * fall);
    scatter.squares += squares;
    scatter.products += squares - 0.5 * (head * head + tail * tail + differences);
  }

 private:
  struct Sums {
    double value;    // The latest d, which is a value less the first.
    double sum;      // Of d.
    double ranked;   // Of i * d, where i counts the values from 0.
    double squares;  // Of d * d.
    double steps;    // Of the square of each change in d.
  };

  static double spread(std::size_t count) {
    const auto n = static_cast<double>(count);
    return (n * n - 1) * n * (1.0 / 12);
  }

  std::array<Sums, N + 1> sums_{};  // Of the values before each one.
  std::size_t count_ = 0;
};

}  // namespace paceline::detail
