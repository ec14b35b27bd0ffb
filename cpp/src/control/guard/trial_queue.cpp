#include "paceline/control/guard/trial_queue.hpp"

#include <algorithm>
#include <utility>

#include "paceline/control/guard/rollback_trial.hpp"

namespace paceline {
namespace {

constexpr std::int64_t kRetrials = 3;
constexpr std::int64_t kLossesInATrial = RollbackTrial::kOldLosses;

// The waits are in units of `updates_at_a_time`, since a trial takes at least that many updates. At
// the longest, lost trials take under 1% of the updates.
constexpr std::int64_t kFirstWait = 2 * kLossesInATrial;
constexpr std::int64_t kMostDoublings = 6;

}  // namespace

void TrialQueue::postpone(Alarm alarm) {
  alarm.is_accepted = true;
  postponed_ = alarm;
}

std::optional<Alarm> TrialQueue::take_due(std::int64_t now, const LossRecord& losses) {
  if (must_wait(now)) return {};
  if (postponed_) return std::exchange(postponed_, {});
  if (!retrial_ || now < retrial_due_) return {};
  const Alarm due = *retrial_;
  retrial_due_ = now + (now - due.onset);
  ++retrials_made_;
  if (retrials_made_ >= kRetrials && !losses.is_dead()) retrial_.reset();
  return due;
}

bool TrialQueue::awaits_first_retrials() const { return retrial_ && retrials_made_ < kRetrials; }

std::optional<Alarm> TrialQueue::take_last_retrial(std::int64_t now) {
  if (now < last_retrial_from_) return {};
  return std::exchange(retrial_, {});
}

void TrialQueue::clear() {
  postponed_.reset();
  retrial_.reset();
}

void TrialQueue::note_lost_trial(const Alarm& alarm, std::int64_t now,
                                 std::int64_t updates_at_a_time, bool may_be_corrupt_data) {
  const std::int64_t wait = (kFirstWait * updates_at_a_time)
                            << std::min(lost_trials_, kMostDoublings);
  wait_ends_ = std::min(now + wait, kMaxCount);
  last_retrial_from_ = now + kLossesInATrial * updates_at_a_time;
  const bool is_first = lost_trials_ == 0;
  lost_trials_ = std::min(lost_trials_ + 1, kMaxCount);
  const bool is_another_rise = retrial_ && retrial_->onset != alarm.onset;
  if (is_another_rise || !may_be_corrupt_data) drop_retrials();
  if (!is_first || !may_be_corrupt_data) return;
  first_lost_onset_ = alarm.onset;
  retrial_ = alarm;
  retrial_->is_accepted = true;
  retrial_->is_retrial = true;
  retrial_due_ = now + (now - alarm.onset);
  retrials_made_ = 0;
}

void TrialQueue::note_rollback(std::int64_t onset) {
  if (retrial_ && retrial_->onset >= onset) retrial_.reset();
  if (postponed_ && postponed_->onset >= onset) postponed_.reset();
  // If it undoes the first rise that lost a trial, that one was no change by design after all.
  if (onset <= first_lost_onset_) lost_trials_ = 0;
  wait_ends_ = 0;
}

std::optional<std::int64_t> TrialQueue::earliest_onset() const {
  if (retrial_) return retrial_->onset;
  return postponed_ ? std::optional(postponed_->onset) : std::nullopt;
}

void TrialQueue::store(Archive& archive) {
  archive.count("lost_trials", lost_trials_);
  archive.count("first_lost_onset", first_lost_onset_);
  archive.count("wait_ends", wait_ends_);
}

}  // namespace paceline
