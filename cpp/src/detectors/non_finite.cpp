#include "paceline/detectors/non_finite.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"

namespace paceline {

NonFinite::NonFinite(std::int64_t count) : count_(checked_count("NonFinite: count", count, 1)) {}

bool NonFinite::update(double value) {
  run_ = std::isfinite(value) ? 0 : std::min(run_ + 1, count_);
  return run_ == count_;
}

}  // namespace paceline
