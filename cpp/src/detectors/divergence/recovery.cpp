#include "paceline/detectors/divergence/recovery.hpp"

#include "stats/robust.hpp"

namespace paceline::divergence {
namespace {

using detail::kHuge;

// A loss that is above its best by less than this share of the progress has recovered.
constexpr double kMild = 0.25;

// After a rollback, the run has so many times as long to reach the goal as it first took.
constexpr std::int64_t kPatience = 4;

}  // namespace

bool Episode::ends_with(const History& history, double best, std::size_t width) {
  const double highest = history.range_of_last(width).highest, excess = highest - best;
  worst = std::max(worst, highest);
  const double progress = history.untrained_level() - best;
  return 2 * excess <= worst - best && highest <= history.explosion_level() &&
         excess <= std::max({kMild * progress, margin / 2, least_rise(best)});
}

void Episode::store(Archive& archive) {
  archive.finite("worst", worst);
  archive.within("margin", margin, 0, kHuge);
}

void RecoveryGoal::set(const History& history) {
  spent_ = 0;
  is_missed_ = false;
  if (history.size() < kFewestForNoise) return;
  const Threshold before = history.threshold(history.size() - kLeastBlocks, history.best_level());
  const double clear = least_rise(before.best) + kClearProgress * before.block_deviation;
  // A run that had made no clear progress need only be no worse than untrained.
  const double level = before.progress > clear ? before.best + kCollapse * before.progress
                                               : history.untrained_level() + clear;
  if (wait_ > 0 && level_ <= level) return;
  std::size_t taken = 0;
  double rates = 0;
  do {
    rates += history[taken].rate;
  } while (history[taken++].level > level && taken < history.size());
  const std::int64_t allowed = kPatience * history.values_per_block();
  const auto blocks = static_cast<std::int64_t>(std::max<std::size_t>(taken, 2));
  level_ = detail::bounded(level);
  wait_ = std::min(allowed * blocks, kMaxCount);
  effort_ = detail::bounded(static_cast<double>(allowed) * rates);
}

bool RecoveryGoal::is_newly_missed(const History& history, std::size_t width, std::int64_t given) {
  if (wait_ == 0 || is_missed_ || history.is_settling()) return false;
  const std::int64_t resumed = history.resumed().index;
  if (given - resumed < wait_ || spent_ < effort_) return false;
  if (history[history.size() - width].first.index < resumed) return false;
  if (history.range_of_last(width).lowest <= level_) return false;
  // A run that met the goal for long went back to trained weights. If those fall short, the cause
  // is a change of data, which another rollback would not mend.
  std::int64_t met = 0;
  for (std::size_t i = 0; i < history.size(); ++i) met += history[i].level <= level_;
  is_missed_ = met * history.values_per_block() < kPatience * wait_;
  return is_missed_;
}

void RecoveryGoal::store(Archive& archive) {
  archive.finite("level", level_);
  archive.count("wait", wait_);
  archive.within("effort", effort_, 0, kHuge);
  archive.within("spent", spent_, 0, kHuge);
  archive.field("is_missed", is_missed_);
}

}  // namespace paceline::divergence
