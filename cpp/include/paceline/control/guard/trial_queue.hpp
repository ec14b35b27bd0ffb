// When the next trial of a rollback is due.
//
// A trial that the old weights lose costs a healthy run a few updates, so the wait after each such
// trial is twice as long as the last. Corrupt data looks like changed data while it lasts, so the
// same old weights are tried again a few times, each when twice as long has passed since the onset.
// That is not done if the model is learning the new data, or once the loss rises a second time with
// no harm, or soon after a rollback, or keeps collapsing. Such data changes by design, and old
// weights may win only because their own kind of data has come round again.
#pragma once

#include <cstdint>
#include <optional>

#include "paceline/control/guard/loss_record.hpp"
#include "paceline/state/archive.hpp"

namespace paceline {

// What a rule has fired on.
struct Alarm {
  std::size_t rule = 0;
  std::int64_t onset = 0;  // The update at which it began.
  std::optional<double> value;
  bool is_accepted = false;  // The run has already gone on at this level.
  bool is_retrial = false;   // Its old weights have lost before.
};

// `now` is the count of updates.
class TrialQueue {
 public:
  bool must_wait(std::int64_t now) const { return now < wait_ends_; }
  void postpone(Alarm alarm);

  bool has_any() const { return postponed_ || retrial_; }
  // Retrials do not run out while the loss is at its untrained level: random labels may go on.
  std::optional<Alarm> take_due(std::int64_t now, const LossRecord& losses);
  // Whether one of the first three retrials is still to come.
  bool awaits_first_retrials() const;
  // For a run that is about to end: a retrial that is not yet due. It waits only until the current
  // weights have given a trial's worth of new losses.
  std::optional<Alarm> take_last_retrial(std::int64_t now);

  void clear();
  void drop_retrials() { retrial_.reset(); }

  // There are no retrials unless the rise `may_be_corrupt_data`.
  void note_lost_trial(const Alarm& alarm, std::int64_t now, std::int64_t updates_at_a_time,
                       bool may_be_corrupt_data);
  void note_rollback(std::int64_t onset);

  // Whether the current weights have ever won a trial.
  bool has_lost_a_trial() const { return lost_trials_ > 0; }

  // The earliest onset that is still to be tried, so that the host keeps the weights from before.
  std::optional<std::int64_t> earliest_onset() const;

  // Without what is still to be tried, since a checkpoint holds no old weights.
  void store(Archive& archive);

 private:
  std::optional<Alarm> postponed_;  // The latest that came during a wait, and has not been tried.
  std::optional<Alarm> retrial_;
  std::int64_t retrial_due_ = 0, retrials_made_ = 0;
  std::int64_t last_retrial_from_ = 0;
  std::int64_t lost_trials_ = 0, first_lost_onset_ = 0, wait_ends_ = 0;
};

}  // namespace paceline
