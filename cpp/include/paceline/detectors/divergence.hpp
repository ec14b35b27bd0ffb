#pragma once

#include "paceline/detectors/divergence/history.hpp"
#include "paceline/detectors/divergence/recovery.hpp"
#include "paceline/detectors/episode_detector.hpp"

namespace paceline {

// Compares the latest stretch of values with the best level of the whole run. Its parts are in
// divergence/: the history, the tests for a rise, the onset and the recovery.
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
turning non-finite, until that loss has clearly improved.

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
