#include "paceline/detectors/last_k.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"

namespace paceline {

LastK::LastK(std::int64_t k, double threshold, Mode mode)
    : threshold_(checked_finite("LastK: threshold", threshold)),
      mode_(mode),
      ring_(static_cast<std::size_t>(checked_count("LastK: k", k, 1, kMaxWindow))),
      least_this_lap_(HUGE_VAL),
      least_from_(ring_.capacity()) {}

bool LastK::update(double value) {
  if (skips(value)) return false;
  value *= sign_of(mode_);
  ring_.push(value);
  least_this_lap_ = std::min(least_this_lap_, value);
  const std::size_t oldest = ring_.head();
  if (oldest == 0) {
    double least = least_this_lap_ = HUGE_VAL;
    for (std::size_t slot = k(); slot-- > 0;)
      least_from_[slot] = least = std::min(least, ring_[slot]);
  }
  return ring_.full() &&
         std::min(least_from_[oldest], least_this_lap_) >= ring_[oldest] - threshold_;
}

void LastK::restart() {
  ring_.clear();
  least_this_lap_ = HUGE_VAL;
}

Finding LastK::feed(const Observation& seen) {
  return {update(seen.value), seen.first_of(static_cast<std::int64_t>(k()))};
}

void LastK::store(Archive& archive) {
  std::vector<double> values = ring_.in_order(sign_of(mode_));
  archive.finite("values", values, k());
  store_skipped(archive);
  if (!archive.loading()) return;
  restart();
  for (const double value : values) update(value);
}

}  // namespace paceline
