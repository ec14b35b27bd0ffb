#include "paceline/detectors/plateau.hpp"

#include <cmath>

#include "inlining.hpp"
#include "stats/robust.hpp"

namespace paceline {
namespace {

using detail::kHuge;

// The shares of the stage that may be found level.
constexpr double kShares[] = {0.25, 0.33, 0.5};

// In standard errors of such a stretch's pace. It is still falling if its pace is above
// kStillFalling. The stretch before it must have fallen faster than kClearFall.
constexpr double kStillFalling = 0.25;
constexpr double kClearFall = 3;

// Several parts of a stretch are each asked whether they fall, so each is allowed more luck.
constexpr double kPartFalling = 1.5;

// In standard errors, how clearly the line must bend. A longer stage has had more chances to bend
// by luck, so more is asked each time that it doubles.
constexpr double kClearBend = 2.5;
constexpr double kPerDoubling = 0.35;

// Noise measured from n independent blocks is taken to be 1 + kDoubt / n times as large.
constexpr double kDoubt = 5;

// In deviations of a block: the most that a level stretch spans, and the least that is a move.
constexpr double kLevelRange = 7;
constexpr double kClearMove = 10;

// A fall may be too slow to show yet, so a stage with no clear fall must last a while before it is
// called level: kWaitAfterMove values if the loss has moved, and otherwise as many as the previous
// stage had, or kLongestWait if there was none.
constexpr std::int64_t kWaitAfterMove = 1000;
constexpr std::int64_t kLongestWait = 10'000;

// A share of a stage of `count` blocks that may be level, and the stretch that it is compared with.
struct Stretch {
  Stretch(std::size_t count, double share)
      : width(static_cast<std::size_t>(share * static_cast<double>(count))),
        start(count - width),
        opening(count / 6),
        earlier(std::max(opening, start - std::min(start, 2 * width))) {}

  std::size_t width, start;
  // Most losses open with a steep drop, which says nothing about the pace that follows it.
  std::size_t opening, earlier;
};

// How values lie round a line fitted to them.
struct Scatter {
  double squares = 0;   // Of the residuals.
  double products = 0;  // Of each residual and the one before it.
};

// From the scatter round a line through each of the last three quarters, of `width` blocks.
// Neighbours that stray together carry less evidence, so it is widened as for an AR(1) process.
double noise_of(Scatter scatter, std::size_t width) {
  const auto n = static_cast<double>(width);
  const double measured = scatter.squares > 0 ? scatter.products / scatter.squares : 0;
  // Fitting a line takes about this much off a correlation.
  const double correlation = std::clamp(measured + (2 + 4 * measured) / n, 0.0, 0.95);
  const double independent = 3 * (n - 2) * (1 - correlation) / (1 + correlation);
  return std::sqrt(scatter.squares / independent) * (1 + kDoubt / independent);
}

double error_of_pace(double noise, std::size_t width) {
  const auto n = static_cast<double>(width);
  return noise * std::sqrt(12 / ((n * n - 1) * n));
}

// The blocks of a stage, oldest first, with the newest at 0 and the recent ones within 1 of it.
class Stage {
 public:
  Stage(const double* means, std::size_t count) : count_(count) {
    const double newest = means[count - 1];
    double unit = 0;
    for (std::size_t i = count / 4; i < count; ++i) {
      unit = std::max(unit, std::abs(means[i] - newest));
    }
    const double scale = 1 / std::max(unit, 1e-300);
    // Summed from the newest back, so that a huge start costs the recent blocks no precision.
    sums_[count] = moments_[count] = 0;
    for (std::size_t i = count; i-- > 0;) {
      blocks_[i] = std::min(std::max((means[i] - newest) * scale, -1e100), 1e100);
      sums_[i] = sums_[i + 1] + blocks_[i];
      moments_[i] = moments_[i + 1] + sums_[i + 1];
    }
    measure_noise();
  }

  // How many of the latest blocks are level after a fall, or 0.
  std::size_t level_after_fall(double clear_bend) const {
    for (const double share : kShares) {
      const auto [width, start, opening, earlier] = Stretch(count_, share);
      const double error = pace_error(width);
      if (pace(start, count_) > kStillFalling * error) continue;
      const double before = pace(earlier, start);
      // A fall that was already slowing may go on too slowly to see, so it must be clearer.
      const bool was_slowing = pace(0, opening) > 2 * before + kClearFall * pace_error(opening);
      // Only ground gained since the opening counts: the rest was a spike's recovery.
      const double gained = *std::min_element(&blocks_[0], &blocks_[opening]) - mean(start, count_);
      const double proven = std::min(before, 3 * gained / static_cast<double>(start));
      if (proven > (was_slowing ? 2 : 1) * kClearFall * error &&
          bend(start - std::min(start, 3 * width), start) > clear_bend * noise_ &&
          range(start) <= kLevelRange * deviation()) {
        return width;
      }
    }
    return 0;
  }

  bool falls_in_latter_half() const {
    const std::size_t half = count_ / 2;
    return pace(count_ - half, count_) > kStillFalling * pace_error(half);
  }

  // Whether the latter half makes no progress, though it may rise or be full of spikes.
  bool is_stalled() const {
    const std::size_t half = count_ / 2, sixth = count_ / 6;
    for (std::size_t part = 0; part < 3; ++part) {
      const std::size_t end = count_ - part * sixth;
      if (fall_by_ranks(end - sixth, end) > kPartFalling) return false;
    }
    return fall_by_ranks(count_ - half, count_) <= kStillFalling &&
           fall_by_ranks(count_ - half, count_ - sixth) <= kPartFalling;
  }

  // Whether the latter half is clearly below the opening, or clearly above an earlier level.
  bool has_moved() const {
    const std::size_t half = count_ / 2, width = count_ / 8;
    const double clear = kClearMove * deviation();
    if (range(0) <= clear) return false;  // A flat stage needs no medians.
    const double now = level(half, count_);
    for (std::size_t begin = 0; begin + width <= half; begin += width) {
      const double then = level(begin, begin + width);
      if (now - then > clear || (begin == 0 && then - now > clear)) return true;
    }
    return false;
  }

  // Whether a line through the whole stage is level or rising.
  bool shows_no_fall() const { return pace(0, count_) <= pace_error(count_); }

 private:
  double mean(std::size_t begin, std::size_t end) const {
    return (sums_[begin] - sums_[end]) / static_cast<double>(end - begin);
  }

  // The least-squares fall per block.
  double pace(std::size_t begin, std::size_t end) const {
    const auto n = static_cast<double>(end - begin);
    const double moment = moments_[begin] - moments_[end] - n * sums_[end];
    return (0.5 * (n - 1) * (sums_[begin] - sums_[end]) - moment) * 12 / ((n * n - 1) * n);
  }

  // How much better a line from `begin` to the end fits if it may turn upward at `corner`: the
  // turn over its standard error, were the noise 1.
  double bend(std::size_t begin, std::size_t corner) const {
    const auto n = static_cast<double>(count_ - begin), w = static_cast<double>(count_ - corner);
    const double sum = w * w / 2, squares = w * (4 * w * w - 1) / 12;  // Of the turn's ramp.
    const double along_line = squares + sum * (n / 2 - w);
    const double product = moments_[corner] + 0.5 * sums_[corner] - sum * mean(begin, count_) +
                           along_line * pace(begin, count_);
    return product /
           std::sqrt(squares - sum * sum / n - along_line * along_line * 12 / ((n * n - 1) * n));
  }

  double pace_error(std::size_t width) const { return error_of_pace(noise_, width); }

  void measure_noise() {
    const std::size_t width = count_ / 4;
    const auto n = static_cast<double>(width);
    Scatter scatter;
    for (std::size_t begin = count_ - 3 * width; begin < count_; begin += width) {
      const double fall = pace(begin, begin + width);
      double line = mean(begin, begin + width) + 0.5 * (n - 1) * fall, previous = 0;
      for (std::size_t i = begin; i < begin + width; ++i, line -= fall) {
        const double residual = blocks_[i] - line;
        scatter.squares += residual * residual;
        scatter.products += residual * previous;
        previous = residual;
      }
    }
    noise_ = std::max(noise_of(scatter, width), kRounding);
  }

  // Of a block, in the latter half. Neither a trend nor a spike swells it.
  double deviation() const {
    std::array<double, Plateau::kBlocks> bends;
    std::size_t count = 0;
    for (std::size_t i = count_ / 2; i < count_; ++i) {
      bends[count++] = std::abs(blocks_[i] - 2 * blocks_[i - 3] + blocks_[i - 6]);
    }
    const double typical = detail::median(bends.data(), count);
    return std::max(typical / (detail::kMedianDeviation * std::sqrt(6.0)), kRounding);
  }

  double range(std::size_t begin) const {
    const auto [least, most] = std::minmax_element(&blocks_[begin], &blocks_[0] + count_);
    return *most - *least;
  }

  double level(std::size_t begin, std::size_t end) const {
    std::array<double, Plateau::kBlocks> some;
    std::copy(&blocks_[begin], &blocks_[0] + end, some.begin());
    return detail::median(some.data(), end - begin);
  }

  double fall_by_ranks(std::size_t begin, std::size_t end) const {
    return detail::fall_by_ranks(&blocks_[begin], end - begin, kRounding);
  }

  // Keeps rounding from deciding on a curve with no noise.
  static constexpr double kRounding = 1e-9;

  std::size_t count_;
  std::array<double, Plateau::kBlocks> blocks_;
  std::array<double, Plateau::kBlocks + 1> sums_, moments_;  // Of the blocks from each one on.
  double noise_ = 0;
};

}  // namespace

std::int64_t Plateau::take(double value) {
  if (skips(value)) return 0;
  value = detail::bounded(value * sign_of(mode_));
  if (count_ == 0) last_ = before_last_ = value;
  // A running median leaves out one odd batch, and nothing else.
  const double middle = detail::median_of_three(before_last_, last_, value);
  if (filled_ == 0) first_ = middle;
  sum_ += middle - first_;
  before_last_ = last_;
  last_ = value;
  return ++filled_ < size_ ? 0 : close_block();
}

PACELINE_NOINLINE std::int64_t Plateau::close_block() {
  means_[count_++] = detail::bounded(first_ + sum_ / static_cast<double>(size_));
  sum_ = 0;
  filled_ = 0;
  if (count_ == kBlocks) {
    count_ /= 2;
    size_ *= 2;
    for (std::size_t i = 0; i < count_; ++i) means_[i] = 0.5 * (means_[2 * i] + means_[2 * i + 1]);
  }
  // The tests are costly, and their verdict changes slowly, so they run at most every 16 values.
  return stage() < values_needed() || stage() % 16 != 0 ? 0 : look();
}

PACELINE_NOINLINE std::int64_t Plateau::look() {
  const std::int64_t length = stage();
  const bool has_waited = length >= (previous_stage_ > 0 ? previous_stage_ : kLongestWait);
  const Stage blocks(means_.data(), count_);
  const double doublings = std::log2(static_cast<double>(length) / kBlocks);
  std::size_t level = blocks.level_after_fall(kClearBend + kPerDoubling * doublings);
  if (level == 0 && !blocks.falls_in_latter_half()) {
    const bool may_judge =
        (has_waited && blocks.shows_no_fall()) || (length >= kWaitAfterMove && blocks.has_moved());
    if (may_judge && blocks.is_stalled()) level = count_ / 2;
  }
  if (level == 0) return 0;
  const std::int64_t values = static_cast<std::int64_t>(level) * size_;
  restart();
  previous_stage_ = length;
  return values;
}

Finding Plateau::feed(const Observation& seen) {
  const std::int64_t level = take(seen.value);
  return level > 0 ? Finding{true, seen.first_of(level)} : Finding{};
}

void Plateau::restart() {
  count_ = 0;
  size_ = 1;
  filled_ = 0;
  first_ = sum_ = last_ = before_last_ = 0;
}

void Plateau::rate_rose() {
  restart();
  previous_stage_ = 0;
}

void Plateau::reset() {
  Detector::reset();
  previous_stage_ = 0;
}

void Plateau::store(Archive& archive) {
  std::vector<double> means(means_.begin(), means_.begin() + static_cast<std::ptrdiff_t>(count_));
  archive.finite("means", means, kBlocks - 1);
  const auto is_bounded = [](double mean) { return std::abs(mean) <= kHuge; };
  archive.require(std::all_of(means.begin(), means.end(), is_bounded), "means", "be within 1e290");
  archive.count("block_size", size_, kMaxCount / static_cast<std::int64_t>(kBlocks));
  archive.require(size_ == 1 || (size_ > 0 && size_ % 2 == 0 && means.size() >= kBlocks / 2),
                  "block_size", "fit the number of means");
  archive.count("filled", filled_, size_ - 1);
  archive.within("first", first_, -kHuge, kHuge);
  const double most = 4 * kHuge * static_cast<double>(filled_);
  archive.within("sum", sum_, -most, most);
  archive.within("last", last_, -kHuge, kHuge);
  archive.within("before_last", before_last_, -kHuge, kHuge);
  archive.count("previous_stage", previous_stage_);
  store_skipped(archive);
  if (!archive.loading()) return;
  std::copy(means.begin(), means.end(), means_.begin());
  count_ = means.size();
}

}  // namespace paceline
