#include "paceline/detectors/non_finite.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"

namespace paceline {

NonFinite::NonFinite(std::int64_t count) : count_(checked_count("NonFinite: count", count, 1)) {}

bool NonFinite::update(double value) {
  overlook(value);
  run_ = std::isfinite(value) ? 0 : std::min(run_ + 1, count_);
  return run_ == count_;
}

Finding NonFinite::feed(const Observation& seen) {
  if (!since_) since_ = seen.update;
  return update(seen.value) ? Finding{true, seen.first_of(count_)} : Finding{};
}

void NonFinite::overlook(double value) {
  if (std::isfinite(value)) since_.reset();
}

void NonFinite::forget(std::int64_t) {
  restart();
  since_.reset();
}

void NonFinite::store(Archive& archive) {
  archive.count("in_a_row", run_, count_);
  archive.count("since", since_);
}

}  // namespace paceline
