#include "paceline/detectors/divergence.hpp"

#include "inlining.hpp"
#include "stats/robust.hpp"

namespace paceline {
namespace {

using detail::kHuge;
using detail::Position;

constexpr std::int64_t kNonFiniteInARow = 5;

// A rise must last for so many blocks, and for this share of the run.
constexpr std::size_t kLeastBlocks = 4;
constexpr double kShareOfRun = 0.05;

// A rise that undoes this share of the progress is a collapse, and need only last kLeastBlocks.
constexpr double kCollapse = 0.75;

// One that undoes less than this share leaves a model that still works.
constexpr double kMild = 0.25;

// Clearly worse is so many deviations of a block, on top of the greater of a share of the level
// and a share of the progress, of at most the last.
constexpr double kDeviations = 5;
constexpr double kShareOfLevel = 0.03;
constexpr double kShareOfProgress = 0.12;

// The median of so many blocks is steadier than one, and needs only so many deviations.
constexpr std::size_t kLongStretch = 16;
constexpr double kLongDeviations = 2.2;
constexpr double kLongShare = 0.1;    // Of the progress.
constexpr double kClearProgress = 3;  // In deviations.

// A positive loss this many times its first value is clearly worse, however noisy it has been.
constexpr double kExplosion = 10;

// The values are coming back if the latest block keeps less than this share of the highest's
// excess.
constexpr double kComingBack = 0.75;

// The noise is measured on at least and at most so many blocks.
constexpr std::size_t kFewestForNoise = 6, kMostForNoise = 64;

// The mean gap between the middle two of four Gaussian values, in standard deviations.
constexpr double kGap = 0.594;

// The anchor comes from four values, which may all be low by luck. Once blocks are steadier than
// that, it is raised by so many gaps.
constexpr double kAnchorSlack = 3;

// After a rollback, the run has so many times as long as it first took to leave a collapsed level.
constexpr std::int64_t kPatience = 4;

// A positive loss has plunged if it falls to this share of a level that was steady within the next.
constexpr double kPlunge = 0.5, kSteady = 0.2;

// Rate limits: of a block that can never be the best, and of one that no rate can unseat.
constexpr double kStruck = -1;
constexpr double kAnyRate = kHuge;

double least_rise(double best) { return kShareOfLevel * std::abs(best); }

}  // namespace

std::optional<Position> Divergence::take(double value, double rate, Position place) {
  if (place.index == resumed_.index) resumed_ = place;
  if (skips(value)) return take_non_finite(place);
  non_finite_ = 0;
  last_ = detail::bounded(value);
  if (!first_ || last_ <= 0) first_ = std::max(last_, 0.0);
  if (grouped_ == 0 && groups_ == 0) open_ = {0, 0, 0, kAnyRate, place};
  group_[grouped_++] = last_;
  return grouped_ < kGroup ? std::nullopt : close_group(std::min(kHuge, std::abs(rate)));
}

PACELINE_NOINLINE std::optional<Position> Divergence::take_non_finite(Position place) {
  if (non_finite_ == kNonFiniteInARow) return {};
  if (non_finite_++ == 0) first_non_finite_ = place;
  if (non_finite_ < kNonFiniteInARow) return {};
  Position onset = first_non_finite_;
  if (!worst_) episode_margin_ = 0;
  bool is_new = !worst_;
  if (count_ == 0 || blocks_[count_ - 1].first.index < resumed_.index) {
    if (grouped_ > 0 || groups_ > 0) onset = open_.first;
  } else {
    const Bar bar = bar_before(count_ - 1, best_level());
    const double excess = std::max(last_, blocks_[count_ - 1].level) - bar.best;
    if (!worst_) episode_margin_ = detail::bounded(bar.margin);
    if (worst_) {
      // A run that had lived on after a mild rise has now died, which is other trouble.
      is_new = std::max(excess, *worst_ - bar.best) < kMild * bar.progress;
    } else if (excess > bar.margin) {
      onset = onset_above(bar);
    }
  }
  worst_ = kHuge;
  return is_new ? std::optional(onset) : std::nullopt;
}

std::optional<Position> Divergence::close_group(double rate) {
  const auto [a, b, c, d] = group_;
  const double one = std::max(std::min(a, b), std::min(c, d));
  const double other = std::min(std::max(a, b), std::max(c, d));
  grouped_ = 0;
  if (!anchor_) {
    anchor_ = std::max({a, b, c, d}) + (count_ > 0 ? kAnchorSlack * blocks_[count_ - 1].spread : 0);
    if (!start_) start_ = std::max(one, other);
  }
  const double weight = 1 / static_cast<double>(size_);
  open_.level = detail::bounded(open_.level + 0.5 * (one + other) * weight);
  open_.spread = detail::bounded(open_.spread + std::abs(one - other) * weight);
  open_.rate = detail::bounded(open_.rate + rate * weight);
  goal_.spent = detail::bounded(goal_.spent + rate * kGroup);
  peak_rate_ = std::max(peak_rate_, rate);
  // A low rate flatters the loss: a level reached so holds only until the rate goes back up.
  if (rate < detail::kNearPeak * peak_rate_) {
    open_.rate_limit = std::min(open_.rate_limit, rate / detail::kNearPeak);
  }
  if (++groups_ < size_) return {};
  groups_ = 0;
  blocks_[count_++] = open_;
  allow_for_rate(rate);
  const std::optional<Position> onset = judge();
  if (count_ == kBlocks) merge_blocks();
  return onset;
}

void Divergence::allow_for_rate(double rate) {
  for (std::size_t i = 0; i < count_; ++i) {
    double& limit = blocks_[i].rate_limit;
    if (limit >= rate || limit == kStruck) continue;
    limit = kStruck;
    anchor_ = std::max(*anchor_, *start_);
    settling_ = static_cast<std::int64_t>(std::max(2 * kLeastBlocks, count_ / 8));
  }
  // The loss takes a while to rise to the level that suits its new rate.
  if (settling_ == 0) return;
  blocks_[count_ - 1].rate_limit = kStruck;
  if (--settling_ == 0) settle();
}

// A loss that a warm restart has left above its best, and no higher than was allowed for, is judged
// from where it now is.
void Divergence::settle() {
  if (worst_ || count_ < 2 * kLeastBlocks) return;
  const std::size_t begin = count_ - 2 * kLeastBlocks;
  const double best = best_level();
  for (std::size_t i = begin; i < count_; ++i) {
    if (blocks_[i].level <= best) return;
  }
  strike_blocks(begin);
  for (std::size_t i = begin; i < begin + kLeastBlocks; ++i) blocks_[i].rate_limit = kAnyRate;
  anchor_ = std::max(*anchor_, blocks_[begin].level);
}

void Divergence::merge_blocks() {
  count_ /= 2;
  size_ *= 2;
  settling_ = (settling_ + 1) / 2;
  for (std::size_t i = 0; i < count_; ++i) {
    const Block a = blocks_[2 * i], b = blocks_[2 * i + 1];
    blocks_[i] = {0.5 * (a.level + b.level), 0.5 * (a.spread + b.spread), 0.5 * (a.rate + b.rate),
                  std::min(a.rate_limit, b.rate_limit), a.first};
  }
  if (size_ == 2) *anchor_ += kAnchorSlack * blocks_[count_ - 1].spread;
}

PACELINE_NOINLINE std::optional<Position> Divergence::judge() {
  if (count_ < kLeastBlocks) return {};
  const double best = best_level();
  const auto lasting =
      static_cast<std::size_t>(std::ceil(kShareOfRun * static_cast<double>(count_)));
  const std::size_t width = std::max(kLeastBlocks, lasting);
  if (worst_) {
    follow_episode(best, width);
    return {};
  }
  const bool has_risen = has_left(best, width, 0) ||
                         (width > kLeastBlocks && has_left(best, kLeastBlocks, kCollapse)) ||
                         has_long_been_above(best);
  const bool has_missed = has_missed_goal(width);
  if (!has_risen && !has_missed) return {};
  const Bar bar = bar_before(count_ - width, best);
  if (!has_missed && keeps_a_step_down(bar)) return {};
  worst_ = blocks_[count_ - 1].level;
  episode_margin_ = detail::bounded(bar.margin);
  goal_.is_missed |= has_missed;
  return has_missed && bar.best + bar.margin > goal_.level ? resumed_ : onset_above(bar);
}

// Whether each of the last `width` blocks is clearly worse, by at least that share of the progress,
// and they are not coming back.
bool Divergence::has_left(double best, std::size_t width, double least_share) const {
  const double latest = blocks_[count_ - 1].level;
  double lowest = latest, highest = latest, spread = 0;
  for (std::size_t i = count_ - width; i < count_; ++i) {
    lowest = std::min(lowest, blocks_[i].level);
    highest = std::max(highest, blocks_[i].level);
    spread = std::max(spread, blocks_[i].spread);
  }
  if (latest - best < kComingBack * (highest - best)) return false;
  if (*first_ > 0 && lowest > kExplosion * *first_) return true;
  if (count_ < kFewestForNoise || lowest - best <= least_rise(best)) return false;
  // A dead model's loss is steady, which shows its collapse even if all that came before was wild.
  if (settling_ == 0 && best > 0 && lowest > 2 * best &&
      lowest - best > std::max(kCollapse * (*start_ - best), kDeviations * spread / kGap)) {
    return true;
  }
  const Bar bar = bar_before(count_ - width, best);
  return lowest - best > std::max(bar.margin, least_share * bar.progress);
}

// A rise that is too small for single blocks to show may still show in the median of many, if it
// has undone a good part of a clear progress.
bool Divergence::has_long_been_above(double best) const {
  if (count_ < kLongStretch + kFewestForNoise) return false;
  const double least = std::max(least_rise(best), kLongShare * (*start_ - best));
  std::array<double, kLongStretch> levels;
  for (std::size_t i = 0; i < kLongStretch; ++i) levels[i] = blocks_[count_ - 1 - i].level;
  if (levels[0] - best <= least ||
      2 * (*std::min_element(levels.begin(), levels.end()) - best) <= least)
    return false;
  const double typical = detail::median(levels.data(), kLongStretch);
  if (blocks_[count_ - 1].level < typical) return false;
  const Bar bar = bar_before(count_ - kLongStretch, best_level(kFewestForNoise));
  const double margin = bar.margin - (kDeviations - kLongDeviations) * bar.deviation;
  return bar.progress > kClearProgress * bar.deviation &&
         typical - bar.best > std::max(least, margin);
}

// Whether the best level was reached in one step from a flat stretch, and a quarter of that step is
// still kept. The loss drops so when seen data comes round again, and creeps up as it is forgotten.
bool Divergence::keeps_a_step_down(const Bar& bar) const {
  const double latest = blocks_[count_ - 1].level;
  for (std::size_t i = kLeastBlocks + 2; i < count_; ++i) {
    const double before = blocks_[i - 2].level, step = before - blocks_[i].level;
    if (step > bar.margin && blocks_[i].level - bar.best < bar.margin &&
        std::abs(blocks_[i - 2 - kLeastBlocks].level - before) < step / 4 &&
        latest < before - step / 4) {
      return true;
    }
  }
  return false;
}

// Ends the episode if the last `width` blocks have recovered.
void Divergence::follow_episode(double best, std::size_t width) {
  double highest = -kHuge;
  for (std::size_t i = count_ - width; i < count_; ++i) {
    highest = std::max(highest, blocks_[i].level);
  }
  worst_ = std::max(*worst_, highest);
  const double excess = highest - best;
  if (2 * excess > *worst_ - best || (*first_ > 0 && highest > kExplosion * *first_)) return;
  if (excess > std::max({kMild * (*start_ - best), episode_margin_ / 2, least_rise(best)})) return;
  worst_.reset();
  // It may never regain its best, so the level that it has recovered to is what it can lose next.
  strike_blocks(count_ - width);
  anchor_ = std::max(*anchor_, highest);
}

void Divergence::strike_blocks(std::size_t end) {
  for (std::size_t i = 0; i < end; ++i) blocks_[i].rate_limit = kStruck;
}

// Of `width` blocks together, since the lowest of many single ones is mostly luck.
double Divergence::best_level(std::size_t width) const {
  double least = HUGE_VAL;
  std::size_t in_a_row = 0;
  for (std::size_t i = 0; i < count_; ++i) {
    in_a_row = blocks_[i].rate_limit == kStruck ? 0 : in_a_row + 1;
    if (in_a_row < width) continue;
    double sum = 0;
    for (std::size_t back = 0; back < width; ++back) sum += blocks_[i - back].level;
    least = std::min(least, sum);
  }
  return std::min(anchor_.value_or(*start_), least / static_cast<double>(width));
}

// The noise is taken from before the block `end`, so that the trouble itself cannot swell it.
Divergence::Bar Divergence::bar_before(std::size_t end, double best) const {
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
  double of_block = of_value / std::sqrt(static_cast<double>(size_) * kGroup);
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
  return {best, progress, least + kDeviations * of_block + allowance, of_block};
}

// The start of the last block that was near the best level, since the rise may have begun in it.
Position Divergence::onset_above(const Bar& bar) const {
  double near = bar.best + std::min(bar.margin, std::max(bar.progress, std::abs(bar.best))) / 3;
  if (first_ > 0.0) near = std::min(near, kExplosion * *first_);
  std::size_t i = count_ - 1;
  while (i > 0 && blocks_[i].level > near && blocks_[i].first.index > resumed_.index) --i;
  return blocks_[before_any_plunge(i)].first;
}

// Broken data, such as labels that are all alike, can make the loss plunge, and the harm shows only
// when sound data returns. So a plunge just before a rise is part of the trouble.
std::size_t Divergence::before_any_plunge(std::size_t block) const {
  const std::size_t span = std::max(3 * kLeastBlocks, count_ / 4);
  if (block < span || blocks_[block - span].first.index < resumed_.index) return block;
  const std::size_t begin = block - span;
  const auto median_of = [&](std::size_t count) {
    std::array<double, kBlocks> levels;
    for (std::size_t i = 0; i < count; ++i) levels[i] = blocks_[begin + i].level;
    return detail::median(levels.data(), count);
  };
  const double usual = median_of(span / 2);
  // The block may already hold some of the rise.
  const double low = std::min(blocks_[block].level, blocks_[block - 1].level);
  if (low < 0 || low >= kPlunge * usual) return block;
  // Such data is at first a shock to a trained model. That shows even where no level is steady.
  const double shock = usual + kMild * std::max(*start_ - usual, usual);
  for (std::size_t i = block - 1; i > begin; --i) {
    if (blocks_[i].level > shock && blocks_[i - 1].level <= shock) return i - 1;
  }
  const auto is_usual = [&](double level) { return std::abs(level - usual) <= kSteady * usual; };
  if (!is_usual(median_of(span))) return block;
  while (!is_usual(blocks_[block].level)) --block;
  return block - (block > 0);  // A jump and the plunge after it may average out in one block.
}

// A model that dies again at once shows no rise, since it never gets below the untrained level.
void Divergence::set_goal() {
  goal_.spent = 0;
  goal_.is_missed = false;
  if (count_ < kFewestForNoise) return;
  const Bar bar = bar_before(count_ - kLeastBlocks, best_level());
  const double clear = least_rise(bar.best) + kClearProgress * bar.deviation;
  const double level = bar.progress > clear ? bar.best + kCollapse * bar.progress : *start_ + clear;
  if (goal_.wait > 0 && goal_.level <= level) return;
  std::size_t taken = 0;
  double rates = 0;
  do {
    rates += blocks_[taken].rate;
  } while (blocks_[taken++].level > level && taken < count_);
  const std::int64_t allowed = kPatience * size_ * static_cast<std::int64_t>(kGroup);
  const auto blocks = static_cast<std::int64_t>(std::max<std::size_t>(taken, 2));
  goal_ = {detail::bounded(level), std::min(allowed * blocks, kMaxCount),
           detail::bounded(static_cast<double>(allowed) * rates)};
}

// Whether the last `width` blocks all fall short of the goal, now that the wait is over.
bool Divergence::has_missed_goal(std::size_t width) const {
  if (goal_.wait == 0 || goal_.is_missed || settling_ > 0) return false;
  if (given() - resumed_.index < goal_.wait || goal_.spent < goal_.effort) return false;
  const Block *const end = blocks_.data() + count_, *const latest = end - width;
  const auto meets_it = [&](const Block& block) { return block.level <= goal_.level; };
  if (latest->first.index < resumed_.index || std::any_of(latest, end, meets_it)) return false;
  // A run that has long met it goes back to trained weights. If they fall short, the data changed.
  const std::int64_t met = std::count_if(blocks_.data(), end, meets_it);
  return met * size_ * static_cast<std::int64_t>(kGroup) < kPatience * goal_.wait;
}

void Divergence::forget(std::int64_t since) {
  set_goal();
  // A block is clean if the next began no later than the trouble.
  std::int64_t next = grouped_ > 0 || groups_ > 0 ? open_.first.update : kMaxCount;
  while (count_ > 0 && next > since) next = blocks_[--count_].first.update;
  // The weights are older than `since` by an unknown span, so no earlier level binds them.
  strike_blocks(count_);
  anchor_.reset();
  if (count_ == 0) {
    start_.reset();
    size_ = 1;
  }
  resumed_.index = given();
  grouped_ = 0;
  groups_ = non_finite_ = 0;
  worst_.reset();
}

void Divergence::Block::store(Archive& archive) {
  archive.within("level", level, -kHuge, kHuge);
  archive.within("spread", spread, 0, kHuge);
  archive.within("rate", rate, 0, kHuge);
  archive.within("rate_limit", rate_limit, kStruck, kAnyRate);
  first.store(archive);
}

void Divergence::Goal::store(Archive& archive) {
  archive.finite("level", level);
  archive.count("wait", wait);
  archive.within("effort", effort, 0, kHuge);
  archive.within("spent", spent, 0, kHuge);
  archive.field("is_missed", is_missed);
}

void Divergence::store(Archive& archive) {
  store_counts(archive);
  detail::store_first(archive, "group", group_.data(), grouped_, kGroup - 1);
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
  archive.within("last", last_, -kHuge, kHuge);
  archive.within("peak_rate", peak_rate_, 0, kHuge);
  archive.count("settling", settling_, kBlocks);
  archive.field("resumed", resumed_);
  archive.field("goal", goal_);
  archive.count("non_finite", non_finite_, kNonFiniteInARow);
  archive.field("first_non_finite", first_non_finite_);
  archive.finite("worst", worst_);
  archive.within("episode_margin", episode_margin_, 0, kHuge);
  if (!archive.loading()) return;
  std::copy(blocks.begin(), blocks.end(), blocks_.begin());
  count_ = blocks.size();
}

}  // namespace paceline
