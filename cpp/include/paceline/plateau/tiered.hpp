#pragma once

#include <optional>

#include "paceline/plateau/detector.hpp"

namespace paceline {

struct Tier {
  double drop;  // The value improved by less than this,
  double loss;  // from a previous value that was better than this,
  double rate;  // while the rate is above this.
};

// The MAC network's rule: the lower the loss, the smaller the gain that still counts as progress.
class Tiered final : public Detector {
 public:
  static constexpr std::size_t kMaxTiers = 1000;
  static std::vector<Tier> default_tiers();

  explicit Tiered(std::vector<Tier> tiers = default_tiers(), Mode mode = Mode::min);

  // True when some tier holds. Never on the first value.
  bool update(double value, double rate);

  const std::vector<Tier>& tiers() const { return tiers_; }
  Mode mode() const { return mode_; }

  bool feed(double value, double rate) override { return update(value, rate); }
  void restart() override {}
  void reset() override;
  std::size_t capacity() const override { return 1; }
  std::string text() const override;
  std::unique_ptr<Detector> clone() const override { return std::make_unique<Tiered>(*this); }

 private:
  void save_to(DetectorState& state) const override;
  void load_from(const DetectorState& state) override;

  std::vector<Tier> tiers_;
  Mode mode_;
  std::optional<double> previous_;
};

}  // namespace paceline
