// Statistics of the losses while the rate climbs. PeakSearch makes every decision from them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "paceline/state/archive.hpp"

namespace paceline {

// The losses of one stage of a climb, as the means of consecutive blocks.
class RangeTest {
 public:
  static constexpr std::size_t kMaxBlocks = 512;
  static constexpr std::int64_t kLeastValues = 4;  // The fewest losses in a block.

  struct Block {
    double place = 0;     // The mean of log10(rate).
    double mean = 0;      // The mean of the losses.
    double variance = 0;  // The variance of one loss.
    double count = 0;     // The number of losses.

    void store(Archive& archive);
  };

  // Requires a positive rate and a finite loss.
  void add(double rate, double loss);

  // Requires kLeastValues in the open block, and room for one more block.
  void close_block();

  void keep_first(std::size_t count);  // Drops the later blocks, and the open one.

  std::int64_t open_values() const { return static_cast<std::int64_t>(open_.count); }
  const std::vector<Block>& blocks() const { return blocks_; }

  // The clearest fall from the earlier losses to the latest ones.
  struct Fall {
    double evidence = 0;  // In standard errors. A fall that is too small to matter gives 0.
    double from = 0, to = 0;
  };
  Fall fall() const;

  // The deviation of one loss over the size of their mean, in the first half of the blocks.
  double relative_noise() const;

  // How many losses it takes to see the least fall that matters.
  double values_to_see_fall() const;

  // Whether the latest block is clearly above the earlier ones. It needs the same margin as a fall.
  bool has_risen() const;

  // Whether the latest losses are far above the best so far.
  bool has_blown_up() const;

  // How fast the loss falls over the last quarter decade of rates, in standard errors, if enough
  // has been seen to tell.
  std::optional<double> clarity_of_fall() const;

  // Whether the loss has stopped falling over the last quarter decade of rates.
  bool has_levelled() const;

  // The lowest rate at which the smoothed loss is nearly at its best. Requires a block.
  double knee() const;

  // How far the latest log loss is above its best, less a standard error, or 0.
  double rebound() const;

  void store(Archive& archive);

 private:
  std::vector<Block> blocks_;
  Block open_;  // The block that is being filled. Its `variance` is the sum of squared deviations.
  bool was_outlier_ = false;
};

}  // namespace paceline
