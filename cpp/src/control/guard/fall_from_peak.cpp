#include "paceline/control/guard/fall_from_peak.hpp"

#include "paceline/control/guard/rollback_trial.hpp"
#include "stats/robust.hpp"

namespace paceline {

void FallFromPeak::note_level(double level) {
  if (level >= lowest_level_) return;
  lowest_level_ = level;
  restart_from(std::nullopt);
}

bool FallFromPeak::goes_on() const {
  const std::size_t first = block_count_ / 4;
  const std::size_t count = block_count_ - first;
  if (count < 2) return false;
  return detail::fall_by_ranks(blocks_.data() + first, count) >= RollbackTrial::kClearDeviations;
}

void FallFromPeak::restart_from(std::optional<double> peak) {
  peak_ = peak;
  block_count_ = 0;
  losses_per_block_ = 1;
  open_sum_ = 0;
  open_count_ = 0;
}

void FallFromPeak::close_block() {
  blocks_[block_count_++] = open_sum_ / static_cast<double>(open_count_);
  open_sum_ = 0;
  open_count_ = 0;
  if (block_count_ < kMostBlocks) return;
  block_count_ /= 2;
  losses_per_block_ *= 2;
  for (std::size_t i = 0; i < block_count_; ++i) {
    blocks_[i] = 0.5 * blocks_[2 * i] + 0.5 * blocks_[2 * i + 1];
  }
}

}  // namespace paceline
