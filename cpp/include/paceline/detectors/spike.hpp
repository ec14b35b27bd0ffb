#pragma once

#include <array>

#include "paceline/detectors/episode_detector.hpp"

namespace paceline {

// Compares each value with the level and the upper tail of the latest few blocks of values. The
// level is the median of about the last 48 values, and the tail is that of the last 128.
class Spike final : public detail::EpisodeDetector<Spike> {
 public:
  static constexpr const char* kName = "Spike";
  static constexpr const char* kDoc =
      R"(True once when three values in a row are far above the recent level. It needs no tuning.

"Far" is well beyond the recent noise, and at least 5% of the level. In a rule, it allows for the
rise that follows a warm restart or a rewarm. It fires again only after the values have calmed down.

A loss that starts at about 0 or wanders round 0, as a policy gradient's does, cannot fire it until
that loss has clearly improved.

It needs 16 values before it judges. It also fires on jumps that would have passed by themselves,
which `Divergence` leaves alone. The two share their other limits.

Args:
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    >>> spike = Spike()
    >>> spike.scan([2.0] * 50 + [9.0] * 10 + [2.0] * 50).nonzero()[0].tolist()
    [52]
    >>> spike.onset
    50)";

  explicit Spike(Mode mode = Mode::min) : EpisodeDetector(mode) {}

  bool in_episode() const { return in_episode_; }

  void forget(std::int64_t since) override;
  void forget_non_finite() override;
  void accept_level(double level) override;
  std::size_t capacity() const override { return kBlockSize + 2 * kBlocks; }
  void store(Archive& archive) override;

 private:
  friend EpisodeDetector;

  static constexpr std::size_t kBlockSize = 16, kBlocks = 8;

  std::optional<detail::Position> take(double value, const Observation& seen,
                                       detail::Position position);
  std::optional<detail::Position> suspected_onset() const;
  void follow_rate(double rate);
  void close_block();
  void set_threshold();

  std::array<double, kBlockSize> open_{};
  std::size_t filled_ = 0;

  // Newest first. A reach is how far a block's second-highest value stood above the level.
  std::array<double, kBlocks> medians_{}, reaches_{};
  std::size_t count_ = 0;
  std::optional<double> start_;  // The level of the untrained model.

  double level_ = 0, margin_ = 0;  // These follow from the other fields.

  double peak_rate_ = 0, low_rate_ = 0;  // The lowest is since the last rise.
  std::optional<double>
      threshold_at_peak_;      // Level plus margin, when the rate was last at its peak.
  std::int64_t settling_ = 0;  // The blocks left in which a warm restart is allowed for.

  std::optional<detail::Position> raised_since_;
  std::int64_t high_ = 0, calm_ = 0;  // Each counts values in a row.
  bool in_episode_ = false;
  std::int64_t held_out_ = 0;  // The values of this episode that were kept out of the blocks.
};

}  // namespace paceline
