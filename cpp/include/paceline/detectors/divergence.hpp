#pragma once

#include "paceline/detectors/divergence/history.hpp"
#include "paceline/detectors/divergence/recovery.hpp"
#include "paceline/detectors/episode_detector.hpp"

namespace paceline {

// Compares the latest stretch of values with the best level of the whole run. Its parts are in
// divergence/: the history, the tests for a rise, the onset and the recovery.
//
// A block is about 1% of the run. It is high if it is above the best level by 5 deviations of a
// block, by 3% of the level, and by a share of all that the loss has fallen. That share is from 1%
// to 12%, and is greater for a loss that is noisy for its size, so a loss near 0 may grow a
// hundredfold and not be high. It fires sooner on a collapse, which undoes three quarters of the
// fall, and on a loss that is ten times its first value. It allows for a loss that steps down at an
// epoch's boundary and then creeps up.
//
// A level that was reached at a lowered rate stops counting when the rate goes back up, and for a
// while the loss may rise by a further 30% of its level or its fall. A first warm-up earns no such
// allowance.
//
// After a rollback or a shift, the next losses are the new level. A model that dies again at once
// shows no rise, so early in a run it also fires if the loss does not regain a quarter of its
// earlier fall, in four times as long as that first took.
class Divergence final : public detail::EpisodeDetector<Divergence> {
 public:
  static constexpr const char* kName = "Divergence";
  static constexpr const char* kDoc =
      R"(True once when the values have left their best level and stayed away. It needs no tuning.

They must have been clearly worse for a twentieth of the run and at least 16 values, or NaN or
infinite 5 times in a row. In a rule, it allows for the rise that follows a warm restart or a
rewarm, and it also sees the losses of updates that a gradient scaler skipped. It fires again only
after a recovery, or if a rollback brings no recovery. In a rule on a held-out loss, such as
"val_loss", one value is enough if it is above the first and ten times the last four.

A loss that starts at about 0 or wanders round 0, as a policy gradient's does, fires it only by
turning non-finite, until that loss has clearly improved. To guard such a run, watch its reward.
Under `mode="max"` every value counts, so a reward that rises from 0 and then collapses is caught.

Where it fails:

- It needs 24 values before it judges anything but NaNs and explosions. For a small rise of a metric
  that comes once an epoch, use `Patience`.
- It misses a rate that is too high but still learns, a model that never learns, and a rise that
  soon mostly mends itself. A huge first loss, or a large constant in the loss, hides a small rise.
- A lasting change of data that raises the loss fires it. Under `Rollback`, a trial of the old
  weights tells the two apart.
- Large correlated noise with no fall can fire it, mostly in the first few hundred values. So can a
  reinforcement-learning loss that opens away from 0, such as one that includes a critic's.
- Without the rates, it takes a warm restart for trouble. With them, it may still fire on a rise
  that outlasts the restart by an eighth of the run, and may miss a collapse among short cycles.

Args:
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    >>> divergence = Divergence()
    >>> divergence.scan([2.0] * 50 + [float("nan")] * 50).nonzero()[0].tolist()
    [54]
    >>> divergence.onset
    50)";

  explicit Divergence(Mode mode = Mode::min) : EpisodeDetector(mode) {}

  bool in_episode() const { return episode_.has_value(); }

  void forget(std::int64_t since) override;
  void forget_non_finite() override;
  void accept_level(double level) override;
  bool sees_skipped_updates() const override { return true; }
  std::size_t capacity() const override { return divergence::History::kBlocks; }
  void store(Archive& archive) override;

 private:
  friend EpisodeDetector;

  // Each of these three returns the onset if it fires.
  std::optional<detail::Position> take(double value, const Observation& seen,
                                       detail::Position position);
  std::optional<detail::Position> take_non_finite(detail::Position position);
  std::optional<detail::Position> judge();  // When a block has closed.

  std::optional<detail::Position> onset_of_non_finite() const;
  std::optional<detail::Position> suspected_onset() const;
  divergence::Threshold threshold_before(std::size_t width) const;  // The last `width` blocks.

  divergence::History history_;
  std::int64_t non_finite_ = 0;  // In a row.
  std::optional<divergence::Episode> episode_;
  divergence::RecoveryGoal goal_;
};

}  // namespace paceline
