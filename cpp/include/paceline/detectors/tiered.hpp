#pragma once

#include <optional>

#include "paceline/detectors/detector.hpp"

namespace paceline {

struct Tier {
  double drop;  // The value improved by less than this,
  double loss;  // from a previous value that was better than this,
  double rate;  // while the rate is above this.

  bool operator==(const Tier& other) const {
    return drop == other.drop && loss == other.loss && rate == other.rate;
  }
};

std::string argument_text(const std::vector<Tier>& tiers);

// The MAC network's rule: the lower the loss, the smaller the gain that still counts as progress.
class Tiered final : public DetectorOf<Tiered> {
 public:
  static constexpr const char* kName = "Tiered";
  static constexpr const char* kDoc =
      R"(True when a value improves too little on the previous one, for how low that already is.

Its `update` takes the current learning rate as well as the value, and it has no `scan`. It is never
true for the first value, and it leaves non-finite values out.

Args:
    tiers: From 1 to 1,000 triples `(drop, loss, rate)`. It is true if, for some triple,
        `previous - value < drop` and `previous < loss`, and the current learning rate is above
        `rate`. The default tiers are those of the MAC network: `(0.015, 0.5, 2e-5)`,
        `(0.008, 0.15, 1e-5)` and `(0.003, 0.10, 5e-6)`.
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    >>> tiered = Tiered([(0.1, 2.0, 1e-5)])
    >>> [tiered.update(loss, 1e-3) for loss in (3.0, 1.5, 1.45)]
    [False, False, True])";

  static constexpr std::size_t kMaxTiers = 1000;
  static std::vector<Tier> default_tiers();

  explicit Tiered(std::vector<Tier> tiers = default_tiers(), Mode mode = Mode::min);

  // True when some tier holds. Never on the first value.
  bool update(double value, double rate);

  const std::vector<Tier>& tiers() const { return tiers_; }
  Mode mode() const { return mode_; }

  static auto parameters() {
    return std::tuple(defaulted("tiers", &Tiered::tiers, default_tiers(), Passing::always_written),
                      mode_parameter());
  }
  static auto readings() { return std::tuple(skipped_reading()); }

  Finding feed(const Observation& seen) override {
    return {update(seen.value, seen.rate_now), seen.update};
  }
  void restart() override {}
  void forget(std::int64_t) override { previous_.reset(); }
  void reset() override;
  void store(Archive& archive) override;

 private:
  std::vector<Tier> tiers_;
  Mode mode_;
  std::optional<double> previous_;
};

}  // namespace paceline
