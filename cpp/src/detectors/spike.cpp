#include "paceline/detectors/spike.hpp"

#include <utility>

#include "inlining.hpp"
#include "stats/robust.hpp"

namespace paceline {
namespace {

using detail::kHuge;
using detail::Position;

constexpr std::int64_t kInARow = 3;

// A high value is above the level by all of these: so many reaches, which is about 6 deviations
// of Gaussian noise; a share of the level; and a share of the progress, which depends on the noise
// and is at most kShareOfProgress.
constexpr double kReaches = 3.3;
constexpr double kShareOfLevel = 0.05;
constexpr double kShareOfProgress = 0.3;

constexpr std::int64_t kCalmInARow = 8;

// An episode longer than this is taken for the new level, so that it cannot hide the next one.
constexpr std::int64_t kMostHeldOut = 64;

constexpr std::int64_t kSettlingBlocks = 8;

}  // namespace

std::optional<Position> Spike::take(double value, const Observation& seen, Position position) {
  const bool is_finite = !skips(value);
  if (is_finite) {
    non_finite_since_.reset();
    loss_level_.add(detail::bounded(value));
  } else if (!non_finite_since_) {
    non_finite_since_ = position;
  }
  // An overflow carries on a jump that has begun. Otherwise it is for Divergence to judge.
  if (!is_finite && (high_ == 0 || in_episode_)) return {};
  value = is_finite ? detail::bounded(value) : kHuge;
  follow_rate(std::min(kHuge, std::abs(seen.rate)));
  const double excess = start_ && has_level() ? value - level_ : 0;

  if (in_episode_) {
    calm_ = 2 * excess <= margin_ ? calm_ + 1 : 0;
    if (calm_ == kCalmInARow) {
      in_episode_ = false;
    } else if (held_out_ < kMostHeldOut) {
      ++held_out_;
      return {};
    }
  } else if (3 * excess <= margin_) {
    raised_since_.reset();
    high_ = 0;
  } else {
    if (!raised_since_) raised_since_ = position;
    high_ = excess > margin_ ? high_ + 1 : 0;
    if (high_ == kInARow) {
      const Position onset = *raised_since_;
      raised_since_.reset();
      in_episode_ = true;
      high_ = calm_ = held_out_ = 0;
      filled_ = 0;
      return onset;
    }
    // The threshold stays where it is until this jump has been judged.
    if (high_ > 0 && (!is_finite || filled_ + 1 == kBlockSize)) return {};
  }
  open_[filled_++] = value;
  if (filled_ == kBlockSize) close_block();
  return {};
}

std::optional<Position> Spike::suspected_onset() const {
  // One high value is an odd batch.
  return high_ > 1 ? raised_since_ : non_finite_since_;
}

void Spike::follow_rate(double rate) {
  if (low_rate_ < detail::kNearPeak * std::min(rate, peak_rate_)) {
    settling_ = kSettlingBlocks;
    low_rate_ = rate;
    set_threshold();
  }
  // In a first warm-up each rate is a new peak, so it does not count as a restart.
  low_rate_ = rate >= peak_rate_ ? rate : std::min(low_rate_, rate);
  peak_rate_ = std::max(peak_rate_, rate);
}

PACELINE_NOINLINE void Spike::close_block() {
  std::sort(open_.begin(), open_.end());
  const double median = open_[kBlockSize / 2], high = open_[kBlockSize - 2];
  // From the earlier levels too, since correlated noise moves whole blocks.
  double lowest = median;
  for (std::size_t i = 0; i < std::min(count_, kBlocks / 2); ++i)
    lowest = std::min(lowest, medians_[i]);
  const double reach = high - lowest;
  if (!start_) start_ = high;
  std::copy_backward(medians_.begin(), medians_.end() - 1, medians_.end());
  std::copy_backward(reaches_.begin(), reaches_.end() - 1, reaches_.end());
  medians_[0] = median;
  reaches_[0] = reach;
  count_ = std::min(count_ + 1, kBlocks);
  filled_ = 0;
  if (settling_ > 0) --settling_;
  set_threshold();
  if (settling_ == 0 && low_rate_ >= detail::kNearPeak * peak_rate_) {
    threshold_at_peak_ = detail::bounded(level_ + margin_);
  }
}

void Spike::set_threshold() {
  if (count_ == 0) {
    // Just after a rollback, all that is known is that the weights are no worse than untrained.
    level_ = start_.value_or(0);
    margin_ = detail::restart_allowance(level_, 0);
    return;
  }
  level_ =
      count_ < 3 ? medians_[0] : detail::median_of_three(medians_[0], medians_[1], medians_[2]);
  double longest = 0, second = 0;
  for (std::size_t i = 0; i < count_; ++i) {
    second = std::max(second, std::min(longest, reaches_[i]));
    longest = std::max(longest, reaches_[i]);
  }
  // With few blocks the longest reach is widened, since all may have been quiet by luck. With more,
  // the second longest is used, since one may hold a burst.
  const double reach = count_ < kBlocks / 2 ? longest * (1 + 1 / static_cast<double>(count_))
                                            : second * (count_ < kBlocks ? 1.25 : 1);
  const double progress = std::max(*start_ - level_, 0.0);
  margin_ = std::max({kReaches * reach, kShareOfLevel * std::abs(level_),
                      detail::share_that_matters(reach, level_, kShareOfProgress) * progress});
  if (settling_ == 0) return;
  margin_ = std::max(margin_, threshold_at_peak_.value_or(*start_) - level_) +
            detail::restart_allowance(level_, progress);
}

void Spike::forget(std::int64_t) {
  filled_ = count_ = 0;
  threshold_at_peak_.reset();
  raised_since_.reset();
  non_finite_since_.reset();
  high_ = calm_ = held_out_ = 0;
  in_episode_ = false;
  set_threshold();
}

void Spike::forget_non_finite() {
  if (!std::exchange(non_finite_since_, {})) return;
  raised_since_.reset();
  high_ = calm_ = held_out_ = 0;
  in_episode_ = false;
}

void Spike::accept_level(double level) {
  const std::optional<Position> non_finite_since = non_finite_since_;
  if (start_) start_ = std::max(*start_, detail::bounded(level));
  forget(0);
  non_finite_since_ = non_finite_since;
}

void Spike::store(Archive& archive) {
  store_shared(archive);
  detail::store_first(archive, "open", open_.data(), filled_, kBlockSize - 1);
  std::size_t reaches = count_;
  detail::store_first(archive, "medians", medians_.data(), count_, kBlocks);
  detail::store_first(archive, "reaches", reaches_.data(), reaches, kBlocks, 2 * kHuge);
  archive.require(reaches == count_, "reaches", "be as many as the medians");
  archive.finite("start", start_);
  archive.require(start_ || count_ == 0, "start", "be known once there are medians");
  archive.within("peak_rate", peak_rate_, 0, kHuge);
  archive.within("low_rate", low_rate_, 0, peak_rate_);
  archive.finite("bar_at_peak", threshold_at_peak_);
  archive.count("settling", settling_, kSettlingBlocks);
  archive.field("raised_since", raised_since_);
  archive.count("high", high_, raised_since_ ? kInARow - 1 : 0);
  archive.field("in_episode", in_episode_);
  archive.count("calm", calm_, in_episode_ ? kCalmInARow - 1 : kCalmInARow);
  archive.count("held_out", held_out_, kMostHeldOut);
  if (archive.loading()) set_threshold();
}

}  // namespace paceline
