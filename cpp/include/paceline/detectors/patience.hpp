#pragma once

#include <optional>

#include "paceline/detectors/detector.hpp"

namespace paceline {

// Counts the values in a row that fail to beat the best by atol + rtol * |best|.
class Patience final : public DetectorOf<Patience> {
 public:
  static constexpr const char* kName = "Patience";
  static constexpr const char* kDoc =
      R"(True once `patience` values in a row have failed to beat the best, until one does.

A value beats the best so far if it is better by more than `atol + rtol * abs(best)`. A non-finite
value is a failure. This counts as Keras does, so torch's `patience=p` is `Patience(p + 1)`.

Args:
    patience: How many failures in a row make it true. It must be at least 1.
    atol: The improvement that is too small to count, as an amount.
    rtol: The improvement that is too small to count, as a share of the best value.
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    >>> Patience(2).scan([3, 2, 2, 2]).tolist()
    [False, False, False, True])";

  explicit Patience(std::int64_t patience, double atol = 0, double rtol = 0, Mode mode = Mode::min);

  // True from the `patience`-th failure in a row. A non-finite value is a failure.
  bool update(double value);

  std::int64_t patience() const { return patience_; }
  double atol() const { return atol_; }
  double rtol() const { return rtol_; }
  Mode mode() const { return mode_; }

  static auto parameters() {
    return std::tuple(required("patience", &Patience::patience),
                      defaulted("atol", &Patience::atol, 0), defaulted("rtol", &Patience::rtol, 0),
                      mode_parameter());
  }

  Finding feed(const Observation& seen) override {
    return update(seen.value) ? Finding{true, seen.first_of(patience_)} : Finding{};
  }
  void overlook(double value) override { improves(value); }
  void restart() override { failures_ = 0; }
  void reset() override;
  void store(Archive& archive) override;

 private:
  bool improves(double value);  // And becomes the best if it does.

  std::int64_t patience_;
  double atol_, rtol_;
  Mode mode_;
  std::optional<double> best_;
  std::int64_t failures_ = 0;
};

}  // namespace paceline
