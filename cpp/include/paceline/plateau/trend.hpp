#pragma once

#include "paceline/plateau/detector.hpp"
#include "paceline/plateau/line_fit.hpp"
#include "paceline/plateau/ring_summary.hpp"

namespace paceline {

// dlib's "has the loss stopped falling?" over the latest `window` values. An update allocates
// nothing, and takes O(log window) for each value that crosses the trimmed quantile.
class Trend final : public Detector {
 public:
  explicit Trend(std::int64_t window, double confidence = 0.51, double trim = 0.1,
                 Mode mode = Mode::min);

  // True when the window is full, and both of dlib's counts of it would equal `window`.
  bool update(double value);

  std::size_t size() const { return ring_.size(); }
  std::size_t steps_without_decrease(bool robust = false) const;  // O(window).
  double slope() const;  // Least squares, per step, of the values as given; 0 for fewer than 2.
  double probability_of_decrease() const;  // That is, of progress; 0.5 for fewer than 3 values.

  std::size_t window() const { return ring_.capacity(); }
  double confidence() const { return confidence_; }
  double trim() const { return trim_; }
  Mode mode() const { return mode_; }

  bool feed(double value, double) override { return update(value); }
  void restart() override;
  bool restarts_on_rise() const override { return true; }
  std::size_t capacity() const override { return window(); }
  std::string text() const override;
  std::unique_ptr<Detector> clone() const override { return std::make_unique<Trend>(*this); }

 private:
  void save_to(DetectorState& state) const override;
  void load_from(const DetectorState& state) override;

  void slide_quantile();

  double confidence_, z_squared_, trim_;
  Mode mode_;
  detail::Ring ring_;
  detail::RingSummary<detail::KeepAll> plain_;
  detail::RingSummary<detail::KeepUpTo> robust_;
  double must_keep_ = 0;
  detail::LineFit plain_fit_, robust_fit_;
};

}  // namespace paceline
