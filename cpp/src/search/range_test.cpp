#include "paceline/search/range_test.hpp"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

using Block = RangeTest::Block;
using Blocks = std::vector<Block>;

constexpr double kLargestLoss = 1e100;  // So that sums of squares stay finite.
constexpr double kOutlier = 6;          // In deviations of one loss.

// A fall matters from this share of the first loss. It is clear from so many standard errors.
constexpr double kLeastFall = 0.02;
constexpr double kClear = 5;

// A blow-up undoes this share of the fall so far, and raises the loss by this share of itself.
constexpr double kUndone = 0.5;
constexpr double kLeastRise = 0.1;

// The loss is level when, over the last kWindow decades and allowing kDoubt standard errors, its
// logarithm falls by less than kSlowFall a decade, and by less than half its mean pace. To wait for
// a clear rise, or for the level to be confirmed, would climb on into rates that do lasting harm.
constexpr double kWindow = 0.25;
constexpr double kDoubt = 1.25;
constexpr double kSlowFall = 0.2;
// With little noise there is no doubt to allow for, so the fall must be all but over.
constexpr double kLeastPace = 0.02;  // Of the mean pace.

// A bottom is often flat for a decade, and the rates at its far end do harm that shows only later.
// So the knee is where the log loss first comes within kNear of its best, or within kNearErrors
// standard errors. A bottom is not symmetric, so a parabola through it would lie far too low.
constexpr double kNear = 0.015, kNearErrors = 2;
constexpr double kBandwidth = 0.2;  // Of the smoothing, in decades.

constexpr std::size_t kWidth = 3;  // The blocks in a level that is compared with the best.

struct Level {
  double mean, variance, count;
};

Level level_of(const Blocks& blocks, std::size_t begin, std::size_t end) {
  Level level{0, 0, 0};
  for (std::size_t i = begin; i < end; ++i) {
    level.count += blocks[i].count;
    // Running means, so that equal losses give exactly equal levels.
    const double weight = blocks[i].count / level.count;
    level.mean += weight * (blocks[i].mean - level.mean);
    level.variance += weight * (blocks[i].variance - level.variance);
  }
  return level;
}

// The lowest level of kWidth blocks in a row, before the block `end`. Requires that many.
Level best_level_of(const Blocks& blocks, std::size_t end) {
  Level best = level_of(blocks, 0, kWidth);
  for (std::size_t begin = 1; begin + kWidth <= end; ++begin) {
    const Level level = level_of(blocks, begin, begin + kWidth);
    if (level.mean < best.mean) best = level;
  }
  return best;
}

// How far `after` is below `before`, in standard errors.
double fall_in_errors(const Level& before, const Level& after) {
  const double error = std::sqrt(before.variance * (1 / before.count + 1 / after.count));
  const double rounding = 1e-12 * std::abs(before.mean) + 1e-150;
  return (before.mean - after.mean) / std::max(error, rounding);
}

std::pair<double, double> extremes(const Blocks& blocks) {
  const auto [least, most] = std::minmax_element(
      blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.mean < b.mean; });
  return {least->mean, most->mean};
}

// The same blocks for the loss's logarithm. Losses that are not all positive have no natural zero,
// so they are given one: as far below the best as the worst is above it.
Blocks logarithms(Blocks blocks) {
  const auto [least, most] = extremes(blocks);
  for (Block& block : blocks) {
    const double height = least > 0 ? block.mean : (block.mean - least) + (most - least);
    const double safe = std::max(height, 1 / kLargestLoss);
    block.variance = std::min(block.variance / (safe * safe), kLargestLoss);
    block.mean = std::log(safe);
  }
  return blocks;
}

double median_variance(Blocks blocks) {
  const auto middle = blocks.begin() + static_cast<std::ptrdiff_t>(blocks.size() / 2);
  std::nth_element(blocks.begin(), middle, blocks.end(),
                   [](const Block& a, const Block& b) { return a.variance < b.variance; });
  return middle->variance;
}

double smoothing_weight(double distance) {
  return std::exp(-0.5 * (distance / kBandwidth) * (distance / kBandwidth));
}

// Roughly that of the smoothed mean at `place`, which must be a block's.
double error_of_smoothing(const Blocks& blocks, double place) {
  Blocks around;
  double count = 0;
  for (const Block& block : blocks) {
    count += block.count * smoothing_weight(block.place - place);
    if (std::abs(block.place - place) < kBandwidth) around.push_back(block);
  }
  return std::sqrt(median_variance(around) / count);
}

struct Line {
  double place = 0, mean = 0, slope = 0;
  double spread = 0;  // The weighted sum of squared distances from `place`.

  double at(double where) const { return mean + slope * (where - place); }
};

// Least squares, with each block's count multiplied by `weight(place)`.
template <class Weight>
Line fit(const Blocks& blocks, Weight weight) {
  Line line;
  double total = 0, product = 0;
  for (const Block& block : blocks) {
    const double own = block.count * weight(block.place);
    if (own < 1e-12) continue;
    total += own;
    const double across = block.place - line.place, up = block.mean - line.mean;
    line.place += own / total * across;
    line.mean += own / total * up;
    line.spread += own * across * (block.place - line.place);
    product += own * up * (block.place - line.place);
  }
  if (line.spread > 1e-9) line.slope = product / line.spread;
  return line;
}

Line fit(const Blocks& blocks) {
  return fit(blocks, [](double) { return 1.0; });
}

struct Slope {
  double value, error;  // Per decade.
};

// Of the last kWindow decades, unless they are all at one rate.
std::optional<Slope> latest_slope(const Blocks& all) {
  const double from = all.back().place - kWindow;
  Blocks window;
  std::copy_if(all.begin(), all.end(), std::back_inserter(window),
               [&](const Block& block) { return block.place > from; });
  const Line line = fit(window);
  if (line.spread <= 1e-9) return std::nullopt;
  return Slope{line.slope, std::sqrt(median_variance(window) / line.spread)};
}

}  // namespace

void RangeTest::add(double rate, double loss) {
  loss = std::clamp(loss, -kLargestLoss, kLargestLoss);
  if (!blocks_.empty()) {
    // One odd batch is held to a limit. A second in a row is believed.
    const std::size_t size = blocks_.size();
    const Level recent = level_of(blocks_, size - std::min<std::size_t>(size, 4), size);
    const double limit = recent.mean + kOutlier * std::sqrt(recent.variance);
    const bool is_outlier = loss > limit;
    if (is_outlier && !was_outlier_) loss = limit;
    was_outlier_ = is_outlier;
  }
  const double distance = loss - open_.mean;
  open_.count += 1;
  open_.place += (std::log10(rate) - open_.place) / open_.count;
  open_.mean += distance / open_.count;
  open_.variance += distance * (loss - open_.mean);
}

void RangeTest::close_block() {
  open_.variance /= open_.count - 1;
  blocks_.push_back(open_);
  open_ = {};
}

void RangeTest::keep_first(std::size_t count) {
  blocks_.resize(std::min(count, blocks_.size()));
  open_ = {};
}

RangeTest::Fall RangeTest::fall() const {
  const std::size_t size = blocks_.size();
  if (size < 4) return {};
  // While the rate is too small to matter, each block falls further than the one before. Once that
  // ends, any clear fall matters, as it must where the loss has a large constant part.
  const auto single = [&](std::size_t back) {
    return level_of(blocks_, size - back, size - back + 1);
  };
  const bool is_easing = fall_in_errors(single(3), single(2)) > kClear &&
                         single(2).mean - single(1).mean < single(3).mean - single(2).mean;
  const double least = is_easing ? 0 : kLeastFall * std::abs(blocks_[0].mean);
  Fall clearest;
  for (std::size_t latest = 1; latest <= 8 && 2 * latest <= size; latest *= 2) {
    const Level before = level_of(blocks_, 0, size - latest);
    const Level after = level_of(blocks_, size - latest, size);
    const double evidence = fall_in_errors(before, after);
    if (before.mean - after.mean > least && evidence > clearest.evidence) {
      clearest = {evidence, before.mean, after.mean};
    }
  }
  return clearest;
}

double RangeTest::relative_noise() const {
  if (blocks_.empty()) return 0;
  const Level opening = level_of(blocks_, 0, (blocks_.size() + 1) / 2);
  return opening.mean == 0 ? HUGE_VAL : std::sqrt(opening.variance) / std::abs(opening.mean);
}

double RangeTest::values_to_see_fall() const {
  if (blocks_.empty()) return 0;
  const double variance = level_of(blocks_, 0, blocks_.size()).variance;
  const double error = kLeastFall * blocks_[0].mean / 2;  // To see it at two errors.
  return variance < error * error * kLargestLoss ? variance / (error * error) : kLargestLoss;
}

bool RangeTest::has_risen() const {
  const std::size_t size = blocks_.size();
  if (size < 4) return false;
  const Level before = level_of(blocks_, 0, size - 1), after = level_of(blocks_, size - 1, size);
  return after.mean - before.mean > kLeastFall * std::abs(before.mean) &&
         fall_in_errors(before, after) < -kClear;
}

bool RangeTest::has_blown_up() const {
  const std::size_t size = blocks_.size();
  if (size < kWidth + 2) return false;
  const Level first = level_of(blocks_, 0, kWidth);
  Level best = best_level_of(blocks_, size - 2);
  best.variance = std::max(best.variance, median_variance(blocks_));
  const double least =
      std::max(kUndone * (first.mean - best.mean), kLeastRise * std::abs(best.mean));
  const auto is_high = [&](std::size_t i) { return blocks_[i].mean - best.mean > least; };
  return is_high(size - 1) && is_high(size - 2) &&
         fall_in_errors(best, level_of(blocks_, size - 2, size)) < -kClear;
}

std::optional<double> RangeTest::clarity_of_fall() const {
  if (blocks_.size() < 6) return std::nullopt;
  const std::optional<Slope> slope = latest_slope(logarithms(blocks_));
  if (!slope) return std::nullopt;
  return -slope->value / std::max(slope->error, 1e-12);
}

bool RangeTest::has_levelled() const {
  if (blocks_.size() < 4 || blocks_.back().place - blocks_.front().place < kWindow + 0.05) {
    return false;
  }
  const Blocks all = logarithms(blocks_);
  const std::optional<Slope> slope = latest_slope(all);
  const double pace = std::max(-fit(all).slope, 0.0);
  return slope && slope->value > std::max(kDoubt * slope->error - std::min(kSlowFall, pace / 2),
                                          -kLeastPace * pace);
}

double RangeTest::knee() const {
  const Blocks all = logarithms(blocks_);
  Blocks smooth = all;
  for (Block& block : smooth) {
    const auto weight = [&](double place) { return smoothing_weight(place - block.place); };
    block.mean = fit(all, weight).at(block.place);
  }
  const auto [least, most] = extremes(smooth);
  const auto first_within = [&smooth](double limit) {
    const auto is_within = [&](const Block& block) { return block.mean <= limit; };
    return std::find_if(smooth.begin(), smooth.end(), is_within)->place;
  };
  // The last two limits matter where a constant part of the loss makes every change look small.
  const double near = std::min({kNear, 0.1 * (most - least), std::sqrt(median_variance(all))});
  const double unclear = kNearErrors * error_of_smoothing(all, first_within(least));
  return std::pow(10.0, first_within(least + std::max(near, unclear)));
}

double RangeTest::rebound() const {
  const std::size_t size = blocks_.size();
  if (size < 2 * kWidth) return 0;
  const Blocks all = logarithms(blocks_);
  const Level best = best_level_of(all, size), latest = level_of(all, size - kWidth, size);
  return std::max(latest.mean - best.mean - std::sqrt(best.variance / best.count), 0.0);
}

void RangeTest::Block::store(Archive& archive) {
  archive.within("place", place, -325, 309);
  archive.within("mean", mean, -2 * kLargestLoss, 2 * kLargestLoss);
  archive.within("variance", variance, 0, 1e250);
  archive.within("count", count, 0, static_cast<double>(kMaxCount));
}

void RangeTest::store(Archive& archive) {
  archive.field("blocks", blocks_);
  const auto is_full = [](const Block& block) { return block.count >= kLeastValues; };
  archive.require(blocks_.size() <= kMaxBlocks, "blocks", "be at most 512");
  archive.require(std::all_of(blocks_.begin(), blocks_.end(), is_full), "blocks", "be full");
  archive.field("open", open_);
  archive.field("was_outlier", was_outlier_);
}

}  // namespace paceline
