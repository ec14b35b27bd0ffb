#include "detectors/divergence/rise_tests.hpp"

#include "stats/robust.hpp"

namespace paceline::divergence {
namespace {

constexpr double kShareOfRun = 0.05;  // For which a rise must last, unless it is a collapse.

// The values are coming back if the latest block keeps less than this share of the highest's
// excess.
constexpr double kComingBack = 0.75;

// The median of so many blocks is steadier than one block, and needs only so many deviations.
constexpr std::size_t kLongStretch = 16;
constexpr double kLongDeviations = 2.2;
constexpr double kLongShare = 0.1;  // Of the progress.

constexpr std::size_t kHighInARow = 3;  // Fewer high values are odd batches.

// Whether the last `width` blocks are falling back. While the rate rises, that cannot last.
bool is_coming_back(const History& history, double best, std::size_t width) {
  const bool rate_rises = history.back().rate > history[history.size() - width].rate;
  const double highest = history.range_of_last(width).highest;
  return !rate_rises && history.back().level - best < kComingBack * (highest - best);
}

// Whether each of the last `width` blocks, or twice as many if they are coming back, is clearly
// worse, and by at least that share of the progress.
bool stays_high(const History& history, double best, std::size_t width, double least_share) {
  if (is_coming_back(history, best, width)) width = std::min(2 * width, history.size());
  const double lowest = history.range_of_last(width).lowest;
  if (lowest > history.explosion_level()) return true;
  if (history.size() < kFewestForNoise || lowest - best <= least_rise(best)) return false;
  const Threshold threshold = history.threshold(history.size() - width, best);
  return lowest - best > std::max(threshold.margin(), least_share * threshold.progress);
}

// A rise that is too small for single blocks to show may still show in the median of many, if it
// has undone a good part of a clear progress.
bool has_drifted(const History& history, double best) {
  const std::size_t size = history.size();
  if (size < kLongStretch + kFewestForNoise) return false;
  const double least = std::max(least_rise(best), kLongShare * (history.untrained_level() - best));
  const double latest = history.back().level;
  if (latest - best <= least || 2 * (history.range_of_last(kLongStretch).lowest - best) <= least) {
    return false;
  }
  std::array<double, kLongStretch> levels;
  for (std::size_t i = 0; i < kLongStretch; ++i) levels[i] = history[size - 1 - i].level;
  const double typical = detail::median(levels.data(), kLongStretch);
  if (latest < typical) return false;
  const Threshold threshold =
      history.threshold(size - kLongStretch, history.best_level(kFewestForNoise));
  const double margin = threshold.floor + kLongDeviations * threshold.block_deviation;
  return threshold.progress > kClearProgress * threshold.block_deviation &&
         typical - threshold.best > std::max(least, margin);
}

// Whether the best level was reached in one step from a flat stretch, and `latest` keeps a quarter
// of that step. The loss drops so when seen data comes round again, and creeps up as it is
// forgotten.
bool keeps_a_step_down(const History& history, const Threshold& threshold, double latest) {
  const double margin = threshold.margin();
  for (std::size_t i = kLeastBlocks + 2; i < history.size(); ++i) {
    const double before = history[i - 2].level, step = before - history[i].level;
    if (step > margin && history[i].level - threshold.best < margin &&
        std::abs(history[i - 2 - kLeastBlocks].level - before) < step / 4 &&
        latest < before - step / 4) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::size_t lasting_width(const History& history) {
  const double share = std::ceil(kShareOfRun * static_cast<double>(history.size()));
  return std::max(kLeastBlocks, static_cast<std::size_t>(share));
}

bool has_risen(const History& history, double best) {
  const std::size_t width = lasting_width(history);
  const bool is_high =
      stays_high(history, best, width, 0) ||
      (width > kLeastBlocks && stays_high(history, best, kLeastBlocks, kCollapse)) ||
      has_drifted(history, best);
  return is_high && !keeps_a_step_down(history, history.threshold(history.size() - width, best),
                                       history.back().level);
}

bool is_rising(const History& history, const Threshold& threshold) {
  const auto is_high = [&](double level, double count) {
    return level >
               std::min(threshold.best + threshold.margin_for(count), history.explosion_level()) &&
           !keeps_a_step_down(history, threshold, level);
  };
  double lowest = history.latest();
  for (std::size_t back = 1; back < kHighInARow; ++back) {
    lowest = std::min(lowest, history.latest(back));
  }
  if (is_high(lowest, kHighInARow)) return true;
  const auto open = static_cast<double>(history.open_values());
  const auto whole = static_cast<double>(history.values_per_block());
  if (!is_high(history.back().level, whole)) return open > 0 && is_high(history.open_level(), open);
  return open == 0 || is_high(history.open_level(), whole);
}

}  // namespace paceline::divergence
