#include "paceline/detectors/tiered.hpp"

#include <algorithm>
#include <utility>

#include "arguments.hpp"

namespace paceline {

std::vector<Tier> Tiered::default_tiers() {
  return {{0.015, 0.5, 2e-5}, {0.008, 0.15, 1e-5}, {0.003, 0.10, 5e-6}};
}

Tiered::Tiered(std::vector<Tier> tiers, Mode mode) : tiers_(std::move(tiers)), mode_(mode) {
  checked_count("Tiered: the number of tiers", static_cast<std::int64_t>(tiers_.size()), 1,
                kMaxTiers);
  for (Tier& tier : tiers_) {
    tier = {checked_finite("Tiered: each drop", tier.drop),
            checked_finite("Tiered: each loss", tier.loss),
            checked_finite("Tiered: each rate", tier.rate)};
  }
}

bool Tiered::update(double value, double rate) {
  if (skips(value)) return false;
  const std::optional<double> previous = std::exchange(previous_, value);
  const double sign = sign_of(mode_);
  return previous && std::any_of(tiers_.begin(), tiers_.end(), [&](const Tier& tier) {
           return sign * (*previous - value) < tier.drop && sign * *previous < sign * tier.loss &&
                  rate > tier.rate;
         });
}

void Tiered::reset() {
  Detector::reset();
  previous_.reset();
}

void Tiered::store(Archive& archive) {
  archive.finite("previous", previous_);
  store_skipped(archive);
}

std::string argument_text(const std::vector<Tier>& tiers) {
  std::string text;
  for (const Tier& tier : tiers) {
    text += (text.empty() ? "[(" : ", (") + number_text(tier.drop) + ", " + number_text(tier.loss) +
            ", " + number_text(tier.rate) + ")";
  }
  return text + "]";
}

}  // namespace paceline
