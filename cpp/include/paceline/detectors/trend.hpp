#pragma once

#include "paceline/detectors/detector.hpp"
#include "paceline/stats/line_fit.hpp"
#include "paceline/stats/ring_summary.hpp"
#include "paceline/stats/trimmed_window.hpp"

namespace paceline {

// dlib's "has the loss stopped falling?" over the latest `window` values. An update takes
// amortised O(log window).
class Trend final : public DetectorOf<Trend> {
 public:
  static constexpr const char* kName = "Trend";
  static constexpr const char* kDoc =
      R"(dlib's test of whether the last `window` values have stopped falling.

It fits a line to the window, and finds the probability that this line falls, given the noise around
it. `update` is true when the window is full and that probability is below `confidence`, both for
all the values and without the worst `trim` share of them. An update takes O(log window) time.

That is exactly when `count_steps_without_decrease` and `count_steps_without_decrease_robust` of the
window both equal its length. Non-finite values are left out. `len()` gives the number of values
that the window holds. In a rule, it starts afresh whenever the learning rate rises.

With a noise of `sigma` in each value, a window of `n` sees a slope down to about
`3.5 * sigma / n**1.5`. A rule that is asked at every step needs three times that slope. A window
that is too long wastes about its own length for each cut, but one that is too short cuts early, and
a cut is never undone. `paceline replay` tries several windows on a log.

Where it fails:

- These read as a plateau: a slow fall under heavy noise, a spike that outlasts the trimmed share, a
  rising loss, a pause before a later drop, and a change below about 1e-7 of the loss.
- Correlated losses, as from unshuffled data, make stretches that look like trends. The window must
  be many times as long as those.
- A schedule that rises more often than once in a window keeps it from ever filling.
- With heavy ties, as in bfloat16 losses, one update may take time in proportion to the ties.

Args:
    window: How many of the latest values the line is fitted to, from 3 to 10,000,000.
    confidence: The probability of a fall below which it fires. It must be above 0.5 and below 1.
        The default fires only when the line is flat or rising, and a higher one fires sooner.
    trim: The share of the values, from 0 to 1, that the second fit leaves out as bad batches.
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    >>> Trend(3).scan([3, 2, 1, 2, 3]).tolist()
    [False, False, False, True, True])";

  explicit Trend(std::int64_t window, double confidence = 0.51, double trim = 0.1,
                 Mode mode = Mode::min);

  // True when the window is full, and both of dlib's counts of it would equal `window`.
  bool update(double value);

  // verdicts[i] = update(values[i]), at a fraction of the cost.
  void scan(const double* values, bool* verdicts, std::size_t count);

  std::size_t size() const { return ring_.size(); }
  std::size_t steps_without_decrease(bool robust = false) const;  // O(window).
  double slope() const;  // Least squares, per step, of the values as given; 0 for fewer than 2.
  double probability_of_decrease() const;  // That is, of progress; 0.5 for fewer than 3 values.

  std::size_t window() const { return ring_.capacity(); }
  double confidence() const { return confidence_; }
  double trim() const { return trim_; }
  Mode mode() const { return mode_; }

  static auto parameters() {
    return std::tuple(required("window", &Trend::window),
                      defaulted("confidence", &Trend::confidence, 0.51),
                      defaulted("trim", &Trend::trim, 0.1), mode_parameter());
  }

  static auto readings() {
    return std::tuple(
        skipped_reading(),
        reading(
            "slope", &Trend::slope,
            "The least-squares slope of the window's values, per value. It is 0 for fewer than 2."),
        reading(
            "probability_of_decrease", &Trend::probability_of_decrease,
            "The probability that the window's values are improving. It is 0.5 for fewer than 3."));
  }

  Finding feed(const Observation& seen) override;
  void restart() override;
  void rate_rose() override { restart(); }
  std::int64_t values_needed() const override { return static_cast<std::int64_t>(window()); }
  std::size_t capacity() const override { return window(); }
  void store(Archive& archive) override;

 private:
  std::size_t scan_batch(const double* values, bool* verdicts, std::size_t most);
  bool is_undecided_when_trimmed();

  double confidence_, z_squared_, trim_;
  Mode mode_;
  detail::Ring ring_;
  detail::RingSummary<detail::KeepAll> plain_;
  detail::TrimmedWindow trimmed_;
  detail::LineFit plain_fit_, robust_fit_;
};

}  // namespace paceline
