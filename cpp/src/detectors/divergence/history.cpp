#include "paceline/detectors/divergence/history.hpp"

#include "stats/robust.hpp"

namespace paceline::divergence {
namespace {

using detail::kHuge;

// Clearly worse is so many deviations, on top of the greater of a share of the level and a share of
// the progress. The latter share depends on the noise, and is at most kShareOfProgress.
constexpr double kDeviations = 5;
constexpr double kShareOfLevel = 0.03;
constexpr double kShareOfProgress = 0.12;

// A positive loss this many times its first value is clearly worse, however noisy it has been.
constexpr double kExplosion = 10;

constexpr std::size_t kMostForNoise = 64;  // In blocks.

// The mean gap between the middle two of four Gaussian values, in standard deviations.
constexpr double kGap = 0.594;

// Rate limits: of a block that can never be the best, and of one that can at any rate.
constexpr double kExcluded = -1;
constexpr double kAnyRate = kHuge;

}  // namespace

double least_rise(double best) { return kShareOfLevel * std::abs(best); }

double Threshold::margin() const { return floor + kDeviations * block_deviation; }

double Threshold::margin_for(double count) const {
  return floor + kDeviations * std::max(block_deviation, value_deviation / std::sqrt(count));
}

void History::begin_block(Position position) { open_ = {0, 0, 0, kAnyRate, position}; }

bool History::close_group(double rate) {
  const auto [a, b, c, d] = latest_;
  const double one = std::max(std::min(a, b), std::min(c, d));
  const double other = std::min(std::max(a, b), std::max(c, d));
  grouped_ = 0;
  if (!anchor_) {
    // The first values after a rollback show how good the restored weights are, unless they have
    // exploded. Then bad data is still coming, and an earlier level of the run is taken instead.
    const double highest = std::max({a, b, c, d});
    const bool has_exploded = count_ > 0 && std::min(one, other) > explosion_level();
    anchor_ = has_exploded ? blocks_[count_ / 2].level : highest;
    if (!start_) start_ = std::max(one, other);
  }
  const double weight = 1 / static_cast<double>(size_);
  open_.level = detail::bounded(open_.level + 0.5 * (one + other) * weight);
  open_.spread = detail::bounded(open_.spread + std::abs(one - other) * weight);
  open_.rate = detail::bounded(open_.rate + rate * weight);
  peak_rate_ = std::max(peak_rate_, rate);
  // A lower rate gives a lower loss, so a level reached at one counts only until the rate rises.
  if (rate < detail::kNearPeak * peak_rate_) {
    open_.rate_limit = std::min(open_.rate_limit, rate / detail::kNearPeak);
  }
  if (++groups_ < size_) return false;
  groups_ = 0;
  blocks_[count_++] = open_;
  allow_for_rate(rate);
  return true;
}

void History::allow_for_rate(double rate) {
  for (std::size_t i = 0; i < count_; ++i) {
    double& limit = blocks_[i].rate_limit;
    if (limit >= rate || limit == kExcluded) continue;
    limit = kExcluded;
    anchor_ = std::max(*anchor_, *start_);
    settling_ = static_cast<std::int64_t>(std::max(2 * kLeastBlocks, count_ / 8));
  }
  // The loss takes a while to rise to the level that suits its new rate.
  if (settling_ == 0) return;
  blocks_[count_ - 1].rate_limit = kExcluded;
  --settling_;
}

void History::compact() {
  if (count_ < kBlocks) return;
  count_ /= 2;
  size_ *= 2;
  settling_ = (settling_ + 1) / 2;
  for (std::size_t i = 0; i < count_; ++i) {
    const Block a = blocks_[2 * i], b = blocks_[2 * i + 1];
    blocks_[i] = {0.5 * (a.level + b.level), 0.5 * (a.spread + b.spread), 0.5 * (a.rate + b.rate),
                  std::min(a.rate_limit, b.rate_limit), a.first};
  }
}

void History::forget(std::int64_t since, std::int64_t next) {
  // A block is clean if the one after it began no later than the trouble.
  std::int64_t end = has_open_block() ? open_.first.update : kMaxCount;
  while (count_ > 0 && end > since) end = blocks_[--count_].first.update;
  // The restored weights are older than `since` by an unknown span, and may be worse than any
  // level that is left.
  exclude_from_best(count_);
  anchor_.reset();
  if (count_ == 0) {
    start_.reset();
    size_ = 1;
  }
  resumed_.index = next;
  grouped_ = 0;
  groups_ = 0;
}

void History::accept_level(double level, std::int64_t next) {
  forget(kMaxCount, next);
  if (first_ > 0.0) first_ = std::max(*first_, level);
}

void History::rebase(std::size_t width) {
  exclude_from_best(count_ - width);
  anchor_ = std::max(*anchor_, range_of_last(width).highest);
}

void History::exclude_from_best(std::size_t end) {
  for (std::size_t i = 0; i < end; ++i) blocks_[i].rate_limit = kExcluded;
}

History::Range History::range_of_last(std::size_t width) const {
  Range range{back().level, back().level};
  for (std::size_t i = count_ - width; i < count_; ++i) {
    range = {std::min(range.lowest, blocks_[i].level), std::max(range.highest, blocks_[i].level)};
  }
  return range;
}

double History::open_level() const {
  return open_.level * static_cast<double>(size_) / static_cast<double>(groups_);
}

double History::explosion_level() const { return first_ > 0.0 ? kExplosion * *first_ : HUGE_VAL; }

bool History::is_leap(double value) const {
  if (!(first_ > 0.0) || value <= *first_) return false;
  return value > kExplosion * *std::max_element(latest_.begin(), latest_.end());
}

// Blocks are taken together because the lowest of many single ones is mostly luck.
double History::best_level(std::size_t width) const {
  double least = HUGE_VAL;
  std::size_t in_a_row = 0;
  for (std::size_t i = 0; i < count_; ++i) {
    in_a_row = blocks_[i].rate_limit == kExcluded ? 0 : in_a_row + 1;
    if (in_a_row < width) continue;
    double sum = 0;
    for (std::size_t back = 0; back < width; ++back) sum += blocks_[i - back].level;
    least = std::min(least, sum);
  }
  return std::min(anchor_.value_or(*start_), least / static_cast<double>(width));
}

Threshold History::threshold(std::size_t end, double best) const {
  end = std::min(std::max(end, kFewestForNoise), count_);
  const std::size_t begin = end - std::min(end, kMostForNoise),
                    lag = std::clamp<std::size_t>(end / 8, 1, 6);
  std::array<double, kMostForNoise> some{};
  std::size_t count = 0;
  for (std::size_t i = begin; i < end; ++i) some[count++] = blocks_[i].spread;
  // The noise grows as a model starts to learn, so the latest blocks alone may show more.
  const std::size_t latest = std::min(count, 2 * kFewestForNoise);
  const double of_late = detail::median(some.data() + count - latest, latest);
  const double of_value = std::max(detail::median(some.data(), count), of_late) / kGap;
  double of_block = of_value / std::sqrt(static_cast<double>(values_per_block()));
  // Correlated values move whole blocks, by more than the values' own scatter accounts for.
  count = 0;
  for (std::size_t i = begin + 2 * lag; i < end; ++i) {
    some[count++] =
        std::abs(blocks_[i].level - 2 * blocks_[i - lag].level + blocks_[i - 2 * lag].level);
  }
  if (count > 0) {
    const double bend = detail::median(some.data(), count);
    of_block = std::max(of_block, bend / (detail::kMedianDeviation * std::sqrt(6.0)));
  }
  const double progress = std::max(*start_ - best, 0.0);
  const double least = std::max(
      least_rise(best), detail::share_that_matters(of_value, best, kShareOfProgress) * progress);
  const double allowance = settling_ > 0 ? detail::restart_allowance(best, progress) : 0;
  return {best, progress, least + allowance, of_value, of_block};
}

void History::Block::store(Archive& archive) {
  archive.within("level", level, -kHuge, kHuge);
  archive.within("spread", spread, 0, kHuge);
  archive.within("rate", rate, 0, kHuge);
  archive.within("rate_limit", rate_limit, kExcluded, kAnyRate);
  first.store(archive);
}

void History::store(Archive& archive) {
  std::size_t ring = kGroup;
  detail::store_first(archive, "latest", latest_.data(), ring, kGroup);
  auto grouped = static_cast<std::int64_t>(grouped_);
  archive.count("grouped", grouped, kGroup - 1);
  archive.field("open", open_);
  archive.count("block_size", size_, kMaxCount / static_cast<std::int64_t>(kGroup * kBlocks));
  archive.require(size_ > 0, "block_size", "be positive");
  archive.count("groups", groups_, size_ - 1);
  std::vector<Block> blocks(blocks_.begin(), blocks_.begin() + static_cast<std::ptrdiff_t>(count_));
  archive.field("blocks", blocks);
  archive.require(blocks.size() < kBlocks, "blocks", "be fewer than 128");
  archive.finite("start", start_);
  archive.finite("anchor", anchor_);
  archive.require(start_ || (blocks.empty() && !anchor_), "start", "be known by now");
  archive.finite("first", first_);
  archive.field("resumed", resumed_);
  archive.within("peak_rate", peak_rate_, 0, kHuge);
  archive.count("settling", settling_, kBlocks);
  if (!archive.loading()) return;
  std::copy(blocks.begin(), blocks.end(), blocks_.begin());
  count_ = blocks.size();
  grouped_ = static_cast<std::size_t>(grouped);
}

}  // namespace paceline::divergence
