#include "paceline/detectors/trial.hpp"

#include <algorithm>
#include <limits>

#include "arguments.hpp"

namespace paceline {
namespace {

constexpr std::int64_t kBadInARow = 5;
// A warm-up starts from a rate of 0, so the first two losses are both of the starting weights.
constexpr std::int64_t kOpeningLosses = 2;
// A missed blow-up costs only the rest of one trial, but a false one hides a good rate. A sound
// REINFORCE loss is positive, and grows with the square of the episodes' length.
constexpr double kBlowUpRatio = 1e4;
constexpr std::int64_t kFinalParts = 5;

}  // namespace

Trial::Trial(std::int64_t steps) : steps_(checked_count("Trial: steps", steps, 1)) {}

std::optional<double> Trial::final_loss() const {
  return final_count_ > 0 ? std::optional(final_mean_) : std::nullopt;
}

Finding Trial::feed(const Observation& seen) {
  return take(seen.step, seen.value) ? Finding{true, seen.first_of(kBadInARow)} : Finding{};
}

bool Trial::take(std::int64_t step, double value) {
  const bool is_finite = !skips(value);
  if (is_finite) {
    if (seen_ == 0 && step == 0) first_loss_ = value;
    if (seen_ < kOpeningLosses) opening_size_ = std::max(opening_size_, value);
    was_always_positive_ &= value > 0;
    if (step >= steps_ - std::max<std::int64_t>(steps_ / kFinalParts, 1)) {
      final_count_ = std::min(final_count_ + 1, kMaxCount);
      const auto count = static_cast<double>(final_count_);
      final_mean_ += value / count - final_mean_ / count;  // Divided first, so it cannot overflow.
    }
  }
  seen_ = std::min(seen_ + 1, kMaxCount);
  const bool is_bad = !is_finite || (was_always_positive_ && value / kBlowUpRatio > opening_size_);
  bad_in_a_row_ = is_bad ? std::min(bad_in_a_row_ + 1, kBadInARow) : 0;
  ruined_ |= bad_in_a_row_ == kBadInARow;
  return bad_in_a_row_ == kBadInARow;
}

void Trial::store(Archive& archive) {
  archive.count("seen", seen_);
  archive.count("bad_in_a_row", bad_in_a_row_, kBadInARow);
  archive.within("opening_size", opening_size_, 1, std::numeric_limits<double>::max());
  archive.field("was_always_positive", was_always_positive_);
  archive.field("ruined", ruined_);
  archive.finite("first_loss", first_loss_);
  archive.count("final_count", final_count_);
  archive.finite("final_mean", final_mean_);
  store_skipped(archive);
}

}  // namespace paceline
