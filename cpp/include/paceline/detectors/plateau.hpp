#pragma once

#include <array>

#include "paceline/detectors/detector.hpp"

namespace paceline {

// "Has the loss stopped falling?", asked of shares of the stage and not of a fixed window. The
// stage is held as at most kBlocks means, which merge in pairs as it grows. A running median of
// three first leaves out single odd batches.
//
// It fires when all of these hold for the last quarter, third or half of the stage:
//
//   The test                                              What it keeps out
//   A line through that stretch is not falling            a loss that still falls
//   The stretch before it fell fast enough to show        a fall too slow to see yet
//   A line through both clearly bends between them        a lucky run of noise
//   Its blocks differ only by noise, below the opening    a spike and its recovery
//
// A stage may have no recent fall to compare with, or may rise, or be full of spikes. It then fires
// when no part of its latter half makes progress, after one of the waits in plateau.cpp.
class Plateau final : public DetectorOf<Plateau> {
 public:
  static constexpr const char* kName = "Plateau";
  static constexpr const char* kDoc =
      R"(True once when the values have been shown to have stopped falling. It needs no window.

It judges the current stage, which is the values since the start, since it last fired, or since the
learning rate last rose. It needs at least 128 of them. It fires when the last quarter or more of
the stage is level, and the stretch before that fell fast enough for the difference to show. A spike
and its recovery do not count as level. Non-finite values are left out. It gives the same verdicts
on `a * loss + b` for any `a > 0`, and its memory is fixed.

Where it fails:

- It is late by design. A run that flattens at step 60,000 goes on to about 80,000. A large spike
  just before the bend can delay it by twice the spike's step, and correlated noise delays it too.
- A steep drop and then a fall too slow for the noise reads as a plateau, as early as the 128th
  value. So does a pause before a later drop.
- A schedule that rises more often than once in 128 values keeps it from firing, with a warning.
- The training loss does not show overfitting. For that, use `Patience` on a validation metric.

Args:
    mode: "min" if lower values are better, or "max" if higher ones are. In a rule, a detector that
        is given no mode takes one from the trainer, or else from the metric's name.

Example:
    This loss is flat from step 1,000 on.

    >>> losses = [max(1000 - step, 0) for step in range(2000)]
    >>> Plateau().scan(losses).nonzero()[0].tolist()
    [1327])";

  static constexpr std::size_t kBlocks = 128;

  explicit Plateau(Mode mode = Mode::min) : mode_(mode) {}

  // True once for each stage, which it ends.
  bool update(double value) { return take(value) > 0; }

  Mode mode() const { return mode_; }
  std::int64_t stage() const { return static_cast<std::int64_t>(count_) * size_ + filled_; }

  static auto parameters() { return std::tuple(mode_parameter()); }

  static auto readings() {
    return std::tuple(skipped_reading(),
                      reading("stage", &Plateau::stage,
                              "How many values it has taken since the start, since it last fired, "
                              "or since the rate last rose."));
  }

  Finding feed(const Observation& seen) override;
  void restart() override;
  void reset() override;
  void rate_rose() override;
  std::int64_t values_needed() const override { return kBlocks; }
  std::size_t capacity() const override { return kBlocks; }
  void store(Archive& archive) override;

 private:
  // Each returns how many of the latest values were level, or 0 if it does not fire.
  std::int64_t take(double value);
  std::int64_t close_block();
  std::int64_t look();

  Mode mode_;
  std::array<double, kBlocks> means_{};
  std::size_t count_ = 0;
  std::int64_t size_ = 1, filled_ = 0;  // Of a block, and of the open one.
  // The open block is summed from its first value, so that equal values give equal means.
  double first_ = 0, sum_ = 0;
  double last_ = 0, before_last_ = 0;
  std::int64_t previous_stage_ = 0;  // Its length, if it ended in a plateau.
};

}  // namespace paceline
