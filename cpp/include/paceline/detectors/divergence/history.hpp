// Divergence's record of a run, and the statistics of it. It decides nothing.
#pragma once

#include <array>
#include <optional>

#include "paceline/detectors/position.hpp"

namespace paceline::divergence {

using detail::Position;

inline constexpr std::size_t kLeastBlocks = 4;     // For which a rise must last.
inline constexpr std::size_t kFewestForNoise = 6;  // The blocks that it takes to measure the noise.

// A rise that undoes this share of the progress is a collapse.
inline constexpr double kCollapse = 0.75;

// Progress is clear from this many deviations of a block.
inline constexpr double kClearProgress = 3;

// The smallest rise from the level `best` that can count as trouble.
double least_rise(double best);

// The best level, and how far above it a level is clearly worse.
struct Threshold {
  double best;
  double progress;  // How far `best` is below the untrained level.
  double floor;     // The rise that matters where there is no noise.
  double value_deviation, block_deviation;

  double margin() const;                  // For a block.
  double margin_for(double count) const;  // For the mean of fewer values than a block has.
};

// The values of a run, as at most kBlocks blocks, which merge in pairs as it grows. A block is made
// of groups of kGroup values, each without its highest and its lowest.
class History {
 public:
  static constexpr std::size_t kGroup = 4, kBlocks = 128;

  struct Block {
    double level = 0;       // The mean of the groups' middle values.
    double spread = 0;      // The mean gap between each group's two middle values.
    double rate = 0;        // The mean learning rate.
    double rate_limit = 0;  // Once the rate passes this, the block cannot be the best level.
    Position first;

    void store(Archive& archive);
  };

  // Requires a finite value, within kHuge. Says whether it closed a block; if so, call compact()
  // before the next.
  bool add(double value, double rate, Position position) {
    if (!first_ || value <= 0) first_ = value > 0 ? value : 0;
    if (!has_open_block()) begin_block(position);
    latest_[grouped_++] = value;
    return grouped_ == kGroup && close_group(rate);
  }
  void compact();

  // After a rollback: drops the blocks from the update `since` on. `next` is the index of the next
  // value, whose update the caller gives to date_resume().
  void forget(std::int64_t since, std::int64_t next);
  void date_resume(Position position) {
    if (position.index == resumed_.index) resumed_ = position;
  }

  // The values are sound at about `level`, and the best level is that of those still to come.
  void accept_level(double level, std::int64_t next);

  // From now on the best level is that of the last `width` blocks, or of later ones.
  void rebase(std::size_t width);

  std::size_t size() const { return count_; }
  const Block& operator[](std::size_t i) const { return blocks_[i]; }
  const Block& back() const { return blocks_[count_ - 1]; }
  std::int64_t values_per_block() const { return size_ * static_cast<std::int64_t>(kGroup); }

  struct Range {
    double lowest, highest;
  };
  Range range_of_last(std::size_t width) const;  // Of the blocks' levels.

  // The values that are in no closed block yet.
  bool has_open_block() const { return grouped_ > 0 || groups_ > 0; }
  Position open_block_start() const { return open_.first; }
  std::int64_t open_values() const { return groups_ * static_cast<std::int64_t>(kGroup); }
  double open_level() const;  // Of those in whole groups. Requires open_values() > 0.

  // The value `back` places before the latest. Requires a closed block, and back < kGroup.
  double latest(std::size_t back = 0) const {
    return latest_[(grouped_ + 2 * kGroup - 1 - back) % kGroup];
  }

  Position resumed() const { return resumed_; }  // Of the first value after the last rollback.
  bool has_block_since_resume() const { return count_ > 0 && back().first.index >= resumed_.index; }
  bool is_settling() const { return settling_ > 0; }  // After a warm restart.

  // Ten times the first value, or infinity once any value has been 0 or less.
  double explosion_level() const;

  // Whether this next value of a positive loss is above the first, and ten times the last four.
  bool is_leap(double value) const;

  // These require a closed block.
  double untrained_level() const { return *start_; }
  double best_level(std::size_t width = 2) const;  // Of so many blocks in a row.
  // Its noise is from the blocks before `end`, so that the trouble itself cannot swell it.
  Threshold threshold(std::size_t end, double best) const;

  void store(Archive& archive);

 private:
  void begin_block(Position position);
  bool close_group(double rate);
  void allow_for_rate(double rate);
  void exclude_from_best(std::size_t end);

  std::array<double, kGroup> latest_{};  // A ring, whose first `grouped_` are the open group.
  std::size_t grouped_ = 0;
  Block open_;
  std::int64_t groups_ = 0, size_ = 1;  // The groups in the open block, and in a whole one.
  std::array<Block, kBlocks> blocks_{};
  std::size_t count_ = 0;

  std::optional<double> start_;   // The level of the untrained model.
  std::optional<double> anchor_;  // The best level is at most this: the start's, or a rollback's.
  std::optional<double> first_;   // The first value, or 0 once any has been 0 or less.
  Position resumed_;

  double peak_rate_ = 0;
  std::int64_t settling_ = 0;  // The blocks left in which a warm restart is allowed for.
};

}  // namespace paceline::divergence
