#pragma once

#include <optional>

#include "paceline/plateau/detector.hpp"

namespace paceline {

// Counts the values in a row that fail to beat the best by atol + rtol * |best|.
class Patience final : public Detector {
 public:
  explicit Patience(std::int64_t patience, double atol = 0, double rtol = 0, Mode mode = Mode::min);

  // True from the `patience`-th failure in a row. A non-finite value is a failure.
  bool update(double value);

  std::int64_t patience() const { return patience_; }
  double atol() const { return atol_; }
  double rtol() const { return rtol_; }
  Mode mode() const { return mode_; }

  bool feed(double value, double) override { return update(value); }
  void overlook(double value) override { improves(value); }
  void restart() override { failures_ = 0; }
  void reset() override;
  std::size_t capacity() const override { return 1; }
  std::string text() const override;
  std::unique_ptr<Detector> clone() const override { return std::make_unique<Patience>(*this); }

 private:
  void save_to(DetectorState& state) const override;
  void load_from(const DetectorState& state) override;

  bool improves(double value);  // And becomes the best if it does.

  std::int64_t patience_;
  double atol_, rtol_;
  Mode mode_;
  std::optional<double> best_;
  std::int64_t failures_ = 0;
};

}  // namespace paceline
