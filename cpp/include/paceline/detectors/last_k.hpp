#pragma once

#include "paceline/detectors/detector.hpp"
#include "paceline/stats/ring.hpp"

namespace paceline {

// tensorpack's monitor: none of the last k values beats the first of them by `threshold`.
class LastK final : public DetectorOf<LastK> {
 public:
  static constexpr const char* kName = "LastK";
  static constexpr const char* kDoc =
      R"(True when none of the last `k` values beats the first of them by more than `threshold`.

This is the test of tensorpack's monitor. It is false until it has `k` values, and it leaves
non-finite values out.

Args:
    k: How many of the latest values it compares, from 1 to 10,000,000.
    threshold: The improvement on the first of those values that is too small to count.
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    >>> LastK(2, threshold=0.5).scan([3, 2, 1.9]).tolist()
    [False, False, True])";

  explicit LastK(std::int64_t k, double threshold = 0, Mode mode = Mode::min);

  bool update(double value);  // Amortised O(1).

  std::size_t k() const { return ring_.capacity(); }
  double threshold() const { return threshold_; }
  Mode mode() const { return mode_; }

  static auto parameters() {
    return std::tuple(required("k", &LastK::k),
                      defaulted("threshold", &LastK::threshold, 0, Passing::optional),
                      mode_parameter());
  }
  static auto readings() { return std::tuple(skipped_reading()); }

  Finding feed(const Observation& seen) override;
  void restart() override;
  std::size_t capacity() const override { return k(); }
  void store(Archive& archive) override;

 private:
  double threshold_;
  Mode mode_;
  detail::Ring ring_;
  // The least value before the head, and the least from each slot of the previous lap to its end.
  double least_this_lap_;
  std::vector<double> least_from_;
};

}  // namespace paceline
