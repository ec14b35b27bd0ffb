// Whether a loss that has risen is still falling from its peak.
//
// A model that is learning new data goes on getting better at it. On shuffled targets the loss
// falls only while the model loses its confidence, and is then flat.
#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <optional>

namespace paceline {

class FallFromPeak {
 public:
  // Requires a finite loss. One that is the highest so far starts the fall anew.
  void add(double loss) {
    if (!peak_ || loss >= *peak_) return restart_from(loss);
    open_sum_ += loss;
    if (++open_count_ == losses_per_block_) close_block();
  }

  // Takes the median of the last few losses. At its lowest so far, any earlier rise is over.
  void note_level(double level);
  double lowest_level() const { return lowest_level_; }  // Infinite before the first.

  // Whether the losses clearly fall, by their ranks, after the first quarter of those since the
  // peak.
  bool goes_on() const;

 private:
  static constexpr std::size_t kMostBlocks = 64;

  void restart_from(std::optional<double> peak);
  void close_block();

  double lowest_level_ = std::numeric_limits<double>::infinity();
  std::optional<double> peak_;  // The highest loss since then.
  // The mean losses of equal blocks. When they fill the array, each two are merged.
  std::array<double, kMostBlocks> blocks_{};
  std::size_t block_count_ = 0;
  std::size_t losses_per_block_ = 1;
  double open_sum_ = 0;  // Of the block that is not yet whole.
  std::size_t open_count_ = 0;
};

}  // namespace paceline
