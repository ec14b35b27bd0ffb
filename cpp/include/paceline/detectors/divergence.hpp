#pragma once

#include <array>

#include "paceline/detectors/episode_detector.hpp"

namespace paceline {

// Sets the latest stretch against the best level of the whole run. The run is held as at most
// kBlocks blocks, which merge in pairs as it grows.
class Divergence final : public detail::EpisodeDetector<Divergence> {
 public:
  static constexpr const char* kName = "Divergence";
  static constexpr const char* kDoc =
      R"(True once when the values have left their best level and are not coming back.

They must have been clearly worse for a twentieth of the run and at least 16 values, or NaN or
infinite 5 times in a row. In a rule it allows for a warm restart or a rewarm, and also sees the
losses of updates that a gradient scaler skipped. It fires again only after a recovery, or if a
rollback brings none.

>>> divergence = Divergence()
>>> divergence.scan([2.0] * 50 + [float("nan")] * 50).nonzero()[0].tolist(), divergence.onset
([54], 50))";

  explicit Divergence(Mode mode = Mode::min) : EpisodeDetector(mode) {}

  void forget(std::int64_t since) override;
  bool sees_skipped_updates() const override { return true; }
  std::size_t capacity() const override { return kBlocks; }
  void store(Archive& archive) override;

 private:
  friend EpisodeDetector;

  static constexpr std::size_t kGroup = 4, kBlocks = 128;

  // Of groups of kGroup values, each without its highest and its lowest.
  struct Block {
    double level = 0, spread = 0;  // The means of their middle, and of the gap across it.
    double rate = 0;               // The mean.
    double rate_limit = 0;         // A rate above this ends its claim to be the best level.
    detail::Position first;

    void store(Archive& archive);
  };

  // What the values are judged by: the best level, and how far above it is clearly worse.
  struct Bar {
    double best, progress, margin, deviation;
  };

  // After a rollback early in a run, a level that any living model reaches, and by when.
  struct Goal {
    double level = 0;
    std::int64_t wait = 0;  // In values, or 0 if there has been no rollback.
    double effort = 0;      // The same wait as a sum of rates, since a lower rate needs longer.
    double spent = 0;       // That sum since the last rollback.
    bool is_missed = false;

    void store(Archive& archive);
  };

  std::optional<detail::Position> take(double value, double rate, detail::Position place);
  std::optional<detail::Position> take_non_finite(detail::Position place);
  std::optional<detail::Position> close_group(double rate);
  std::optional<detail::Position> judge();
  void allow_for_rate(double rate);
  void merge_blocks();
  bool has_left(double best, std::size_t width, double least_share) const;
  bool has_long_been_above(double best) const;
  bool keeps_a_step_down(const Bar& bar) const;
  void settle();
  void follow_episode(double best, std::size_t width);
  void strike_blocks(std::size_t end);
  double best_level(std::size_t width = 2) const;
  Bar bar_before(std::size_t end, double best) const;
  detail::Position onset_above(const Bar& bar) const;
  std::size_t before_any_plunge(std::size_t block) const;
  void set_goal();
  bool has_missed_goal(std::size_t width) const;

  std::array<double, kGroup> group_{};
  std::size_t grouped_ = 0;
  Block open_;
  std::int64_t groups_ = 0, size_ = 1;  // The groups in the open block, and in a whole one.
  std::array<Block, kBlocks> blocks_{};
  std::size_t count_ = 0;

  std::optional<double> start_;   // The level of the untrained model.
  std::optional<double> anchor_;  // The level at the start, or just after a rollback.
  std::optional<double> first_;   // The first value, or 0 once any has been 0 or less.
  double last_ = 0;
  detail::Position resumed_;  // Of the first value after the last rollback.
  Goal goal_;

  double peak_rate_ = 0;
  std::int64_t settling_ = 0;  // The blocks left in which a warm restart is allowed for.

  std::int64_t non_finite_ = 0;  // In a row.
  detail::Position first_non_finite_;

  std::optional<double> worst_;  // The highest level of the episode, while there is one.
  double episode_margin_ = 0;    // From before it, since the trouble swells the noise.
};

}  // namespace paceline
