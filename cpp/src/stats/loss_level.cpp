#include "paceline/stats/loss_level.hpp"

#include <utility>

#include "stats/robust.hpp"

namespace paceline::detail {
namespace {

// A loss wanders round 0 if its sign changes so often in its opening. One odd value makes two
// changes.
constexpr std::int64_t kOpening = 32, kSignChanges = 3;

// It has clearly improved when a whole block is below the baseline, and the block's mean is below
// it by kClearFall times the mean distance between neighbouring values, and between blocks.
constexpr std::int64_t kBlockSize = 16;
constexpr double kClearFall = 8;

void add_to_mean(double& mean, double value, std::int64_t count) {
  mean = bounded(count == 1 ? value : mean + (value - mean) / static_cast<double>(count));
}

}  // namespace

void LossLevel::take(double loss) {
  if (count_ == 0) {
    exists_ = std::abs(loss) >= kAboutZero;
    baseline_ = exists_ ? 0 : loss;
  } else {
    add_to_mean(value_gap_, std::abs(loss - last_), count_);
    if (exists_ && loss != 0 && (loss < 0) != was_negative_)
      exists_ = ++sign_changes_ < kSignChanges;
  }
  last_ = loss;
  if (loss != 0) was_negative_ = loss < 0;
  const std::int64_t filled = count_++ % kBlockSize;
  highest_ = filled == 0 ? loss : std::max(highest_, loss);
  add_to_mean(mean_, loss, filled + 1);
  if (filled + 1 == kBlockSize) close_block();
  is_final_ = exists_ && count_ >= kOpening;
}

void LossLevel::close_block() {
  const double previous = std::exchange(previous_mean_, mean_);
  if (count_ == kBlockSize) return;
  add_to_mean(block_gap_, std::abs(mean_ - previous), count_ / kBlockSize - 1);
  exists_ |=
      highest_ < baseline_ && baseline_ - mean_ > kClearFall * std::max(value_gap_, block_gap_);
}

void LossLevel::store(Archive& archive) {
  archive.field("exists", exists_);
  archive.count("count", count_);
  archive.count("sign_changes", sign_changes_, kSignChanges);
  archive.within("last", last_, -kHuge, kHuge);
  archive.field("was_negative", was_negative_);
  archive.within("baseline", baseline_, -kAboutZero, kAboutZero);
  archive.within("mean", mean_, -kHuge, kHuge);
  archive.within("highest", highest_, -kHuge, kHuge);
  archive.within("previous_mean", previous_mean_, -kHuge, kHuge);
  archive.within("value_gap", value_gap_, 0, kHuge);
  archive.within("block_gap", block_gap_, 0, kHuge);
  if (archive.loading()) is_final_ = exists_ && count_ >= kOpening;
}

}  // namespace paceline::detail
