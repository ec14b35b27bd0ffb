#include "paceline/detectors/patience.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"

namespace paceline {

Patience::Patience(std::int64_t patience, double atol, double rtol, Mode mode)
    : patience_(checked_count("Patience: patience", patience, 1)),
      atol_(checked_at_least("Patience: atol", atol, 0)),
      rtol_(checked_at_least("Patience: rtol", rtol, 0)),
      mode_(mode) {}

bool Patience::update(double value) {
  failures_ = improves(value) ? 0 : std::min(failures_ + 1, patience_);
  return failures_ == patience_;
}

bool Patience::improves(double value) {
  if (!std::isfinite(value)) return false;
  const double sign = sign_of(mode_);
  if (best_ && !(sign * value < sign * *best_ - (atol_ + rtol_ * std::fabs(*best_)))) return false;
  best_ = value;
  return true;
}

void Patience::reset() {
  Detector::reset();
  best_.reset();
}

void Patience::store(Archive& archive) {
  archive.finite("best", best_);
  archive.count("in_a_row", failures_, patience_);
}

}  // namespace paceline
