#include "paceline/detectors/divergence.hpp"

#include "detectors/divergence/onset.hpp"
#include "detectors/divergence/rise_tests.hpp"
#include "inlining.hpp"
#include "stats/robust.hpp"

namespace paceline {
namespace {

using detail::kHuge;
using detail::Position;
using divergence::Threshold;

constexpr std::int64_t kNonFiniteInARow = 5;

}  // namespace

std::optional<Position> Divergence::take(double value, const Observation& seen, Position position) {
  history_.date_resume(position);
  if (skips(value)) return take_non_finite(position);
  non_finite_ = 0;
  non_finite_since_.reset();
  value = detail::bounded(value);
  if (seen.is_held_out && !episode_ && has_level() && history_.is_leap(value)) {
    episode_ = {value, 0};
    return position;
  }
  const double rate = std::min(kHuge, std::abs(seen.rate));
  loss_level_.add(value);
  goal_.add_rate(rate);
  if (!history_.add(value, rate, position)) return {};
  const std::optional<Position> onset = judge();
  history_.compact();
  return onset;
}

PACELINE_NOINLINE std::optional<Position> Divergence::take_non_finite(Position position) {
  if (non_finite_ == kNonFiniteInARow) return {};
  if (non_finite_++ == 0) non_finite_since_ = position;
  if (non_finite_ < kNonFiniteInARow) return {};
  if (episode_) {
    episode_->worst = kHuge;
    return {};
  }
  const bool has_threshold = history_.has_block_since_resume();
  episode_ = {kHuge, has_threshold ? detail::bounded(threshold_before(1).margin()) : 0};
  return onset_of_non_finite();
}

PACELINE_NOINLINE std::optional<Position> Divergence::judge() {
  if (history_.size() < divergence::kLeastBlocks) return {};
  const double best = history_.best_level();
  const std::size_t width = divergence::lasting_width(history_);
  if (episode_) {
    if (!episode_->ends_with(history_, best, width)) return {};
    episode_.reset();
    history_.rebase(width);  // It may never regain its best, and must be able to fire again.
    return {};
  }
  if (!has_level()) return {};
  const bool has_missed_goal = goal_.is_newly_missed(history_, width, given());
  if (!has_missed_goal && !divergence::has_risen(history_, best)) return {};
  const Threshold threshold = threshold_before(width);
  episode_ = {history_.back().level, detail::bounded(threshold.margin())};
  const bool never_recovered = has_missed_goal && best + threshold.margin() > goal_.level();
  return never_recovered ? history_.resumed() : onset_of_rise(history_, threshold);
}

// Values that overflow have often been growing for a while, and the trouble began there.
std::optional<Position> Divergence::onset_of_non_finite() const {
  if (!non_finite_since_ || !has_level()) return non_finite_since_;
  if (!history_.has_block_since_resume()) {
    return history_.has_open_block() ? history_.open_block_start() : non_finite_since_;
  }
  const Threshold threshold = threshold_before(1);
  const double excess = std::max(history_.latest(), history_.back().level) - threshold.best;
  return excess > threshold.margin() ? onset_of_rise(history_, threshold) : non_finite_since_;
}

std::optional<Position> Divergence::suspected_onset() const {
  if (non_finite_since_) return onset_of_non_finite();
  if (!has_level() || !history_.has_block_since_resume()) return {};
  const Threshold threshold = threshold_before(divergence::lasting_width(history_));
  if (!is_rising(history_, threshold)) return {};
  return onset_of_rise(history_, threshold);
}

Threshold Divergence::threshold_before(std::size_t width) const {
  const std::size_t size = history_.size();
  return history_.threshold(size - std::min(size, width), history_.best_level());
}

void Divergence::forget(std::int64_t since) {
  goal_.set(history_);
  history_.forget(since, given());
  non_finite_ = 0;
  non_finite_since_.reset();
  episode_.reset();
}

void Divergence::forget_non_finite() {
  if (non_finite_ == kNonFiniteInARow) episode_.reset();
  non_finite_ = 0;
  non_finite_since_.reset();
}

void Divergence::accept_level(double level) {
  goal_.set_for_later(history_);
  history_.accept_level(detail::bounded(level), given());
  if (non_finite_ < kNonFiniteInARow) episode_.reset();
}

void Divergence::store(Archive& archive) {
  store_shared(archive);
  archive.field("history", history_);
  archive.count("non_finite", non_finite_, kNonFiniteInARow);
  archive.field("episode", episode_);
  archive.field("goal", goal_);
}

}  // namespace paceline
