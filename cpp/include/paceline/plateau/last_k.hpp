#pragma once

#include "paceline/plateau/detector.hpp"
#include "paceline/plateau/ring.hpp"

namespace paceline {

// tensorpack's monitor: none of the last k values beats the first of them by `threshold`.
class LastK final : public Detector {
 public:
  explicit LastK(std::int64_t k, double threshold = 0, Mode mode = Mode::min);

  bool update(double value);  // Amortised O(1).

  std::size_t k() const { return ring_.capacity(); }
  double threshold() const { return threshold_; }
  Mode mode() const { return mode_; }

  bool feed(double value, double) override { return update(value); }
  void restart() override;
  std::size_t capacity() const override { return k(); }
  std::string text() const override;
  std::unique_ptr<Detector> clone() const override { return std::make_unique<LastK>(*this); }

 private:
  void save_to(DetectorState& state) const override;
  void load_from(const DetectorState& state) override;

  double threshold_;
  Mode mode_;
  detail::Ring ring_;
  // The least value before the head, and the least from each slot of the previous lap to its end.
  double least_this_lap_;
  std::vector<double> least_from_;
};

}  // namespace paceline
