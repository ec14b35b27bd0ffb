#include "paceline/control/guard/loss_record.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "paceline/control/guard/rollback_trial.hpp"
#include "stats/robust.hpp"

namespace paceline {
namespace {

// A level is that of the untrained model if it is within this share of it.
constexpr double kNearUntrained = 0.1;

// The loss has exploded if its last few values are so many times the highest sound level.
constexpr double kExplosion = 10;
constexpr std::size_t kLastFew = 3;

// One stretch of corrupt data can bring two collapses: one as it begins, and one as it ends.
constexpr std::int64_t kMostCollapsesByCorruption = 2;

// Losses have jumped if they form two groups, with a gap of so many times the larger one's range.
constexpr double kJumpInRanges = 2;

// How many of these came before such a jump, or 0 if there is none. A lone last one is no group.
std::size_t count_before_jump(std::vector<double> losses) {
  for (double& loss : losses) loss = detail::comparable(loss);
  for (std::size_t count = 1; count + 1 < losses.size(); ++count) {
    const auto split = losses.begin() + static_cast<std::ptrdiff_t>(count);
    const auto [lowest_before, highest_before] = std::minmax_element(losses.begin(), split);
    const auto [lowest_after, highest_after] = std::minmax_element(split, losses.end());
    const bool are_most_before = 2 * count >= losses.size();
    const double range =
        are_most_before ? *highest_before - *lowest_before : *highest_after - *lowest_after;
    if (*lowest_after - *highest_before > kJumpInRanges * range) return count;
  }
  return 0;
}

// The Theil-Sen slope of their logarithms, as a factor. Requires two or more positive losses.
double typical_factor_per_loss(const std::vector<double>& losses) {
  std::vector<double> slopes;
  for (std::size_t i = 0; i < losses.size(); ++i) {
    for (std::size_t j = i + 1; j < losses.size(); ++j) {
      slopes.push_back((std::log(losses[j]) - std::log(losses[i])) / static_cast<double>(j - i));
    }
  }
  return std::exp(detail::median(slopes.data(), slopes.size()));
}

}  // namespace

// An onset is known only roughly, and one sound loss from before it could decide a trial.
std::vector<double> LossRecord::latest(std::int64_t since) const {
  std::vector<double> losses;
  std::size_t before_onset = 0;
  for (std::size_t i = count_ - std::min(count_, kLatest); i < count_; ++i) {
    const Loss& loss = latest_[i % kLatest];
    losses.push_back(loss.value);
    if (loss.update < since) ++before_onset;
  }
  // Losses after a jump may be far apart. The earlier ones then show how steady those before were.
  const std::vector<double> with_earlier = recent();
  const std::size_t after_jump = with_earlier.size() - count_before_jump(with_earlier);
  const std::size_t before_jump = losses.size() - std::min(after_jump, losses.size());
  const std::size_t sound = std::max({before_onset, before_jump, count_before_jump(losses)});
  losses.erase(losses.begin(), losses.begin() + static_cast<std::ptrdiff_t>(sound));
  if (has_exploded()) {
    const auto is_exploded = [&](double loss) { return loss > kExplosion * highest_sound_; };
    losses.erase(losses.begin(), std::find_if(losses.begin(), losses.end(), is_exploded));
  }
  return losses;
}

std::optional<double> LossRecord::last() const {
  if (count_ == 0) return {};
  return latest_[(count_ - 1) % kLatest].value;
}

void LossRecord::forget_latest() {
  count_ = 0;
  lowest_.reset();
  fall_ = {};
  lowest_since_collapse_.reset();
  collapses_ = 0;
  restored_ = Restored{};
}

void LossRecord::note_restored_updates(std::int64_t updates) {
  if (restored_) restored_->had_learned = has_fallen() && !was_untrained_after(updates);
}

void LossRecord::note_restored_loss(double loss) {
  if (!restored_) return;
  if (!(loss <= top_of_untrained_level())) restored_->have_done_worse_than_untrained = true;
  if (loss < bottom_of_untrained_level()) restored_.reset();
}

bool LossRecord::is_data_at_fault() const {
  if (!restored_ || !(untrained_ > 0.0)) return false;
  return restored_->had_learned || !restored_->have_done_worse_than_untrained;
}

double LossRecord::factor_per_update() const {
  const std::vector<double> losses = since_recent_peak();
  if (losses.size() < kLatest || *std::min_element(losses.begin(), losses.end()) <= 0) return 1;
  const double deviations = detail::fall_by_ranks(losses.data(), losses.size());
  return deviations >= RollbackTrial::kClearDeviations ? typical_factor_per_loss(losses) : 1;
}

// The losses in `earlier_` and `latest_`, oldest first.
std::vector<double> LossRecord::recent() const {
  std::vector<double> losses;
  for (std::size_t i = count_ - std::min(count_, 2 * kLatest); i < count_; ++i) {
    const bool is_in_ring = i + kLatest >= count_;
    const std::size_t slot = i % kLatest;
    losses.push_back(detail::comparable(is_in_ring ? latest_[slot].value : earlier_[slot]));
  }
  return losses;
}

// Those of them that came after the highest.
std::vector<double> LossRecord::since_recent_peak() const {
  const std::vector<double> losses = recent();
  const auto count_after_peak = std::max_element(losses.rbegin(), losses.rend()) - losses.rbegin();
  return {losses.end() - count_after_peak, losses.end()};
}

// On random labels a loss falls too, but only towards the level of chance. If the run has halved
// its first loss, that loss is taken for this level. Otherwise it may be a pretrained model's.
bool LossRecord::shows_learning() const {
  if (!fall_.goes_on()) return false;
  const bool began_at_chance = untrained_ > 0.0 && fall_.lowest_level() < 0.5 * *untrained_;
  return !began_at_chance || median_of_last(kLatest) < bottom_of_untrained_level();
}

bool LossRecord::has_lost_all() const {
  if (!(untrained_ > 0.0) || !fell_at_) return false;
  const double bottom = bottom_of_untrained_level();
  const double factor = factor_per_update();
  const double next_loss = factor * median_of_last(1);
  const bool is_learning_again = factor < 1 && next_loss < bottom;
  return median_of_last(kLatest) >= bottom && !is_learning_again;
}

bool LossRecord::is_worse_than_untrained() const {
  if (!(untrained_ > 0.0) || count_ < kLatest) return false;
  const auto is_worse = [&](const Loss& loss) { return loss.value > top_of_untrained_level(); };
  return std::all_of(latest_.begin(), latest_.end(), is_worse);
}

bool LossRecord::is_dead() const {
  return has_lost_all() && median_of_last(kLatest) <= top_of_untrained_level();
}

bool LossRecord::has_exploded() const {
  return untrained_ > 0.0 && median_of_last(kLastFew) > kExplosion * highest_sound_;
}

bool LossRecord::exploded_before_nans() const {
  return untrained_ > 0.0 && median_of_last(kLatest) > kExplosion * highest_sound_;
}

bool LossRecord::is_half_way_back() const {
  if (!(untrained_ > 0.0) || !lowest_) return false;
  const double level = std::max(median_of_last(kLatest), median_of_last(kLastFew));
  return level < 0.5 * *lowest_ + 0.5 * highest_since_lowest_;
}

double LossRecord::top_of_untrained_level() const {
  return (1 + kNearUntrained) * untrained_.value_or(0);
}

double LossRecord::bottom_of_untrained_level() const {
  return (1 - kNearUntrained) * untrained_.value_or(0);
}

double LossRecord::accept_level() {
  const double level = std::max(median_of_last(kLatest), median_of_last(kLastFew));
  highest_sound_ = std::max(highest_sound_, level);
  lowest_ = level;
  highest_since_lowest_ = level;
  return level;
}

void LossRecord::update_levels(std::int64_t update, double loss) {
  if (!std::isfinite(loss)) return;
  if (!untrained_) {
    untrained_ = detail::bounded(loss);
    highest_sound_ = std::max(highest_sound_, *untrained_);
    return;
  }
  const double level = median_of_last(kLatest);
  if (!fell_at_ && level < bottom_of_untrained_level()) fell_at_ = update;
  const bool is_lowest = !lowest_ || level < *lowest_;
  if (is_lowest) lowest_ = level;
  highest_since_lowest_ = is_lowest ? level : std::max(highest_since_lowest_, level);
  fall_.note_level(level);
  count_collapse(level);
}

// In a collapse, the level more than doubles, and reaches the untrained one.
void LossRecord::count_collapse(double level) {
  const double lowest = std::min(level, lowest_since_collapse_.value_or(level));
  const double bottom = bottom_of_untrained_level();
  const bool had_learned = lowest > 0 && lowest < bottom;
  const bool is_collapse = had_learned && level > 2 * lowest && level >= bottom;
  lowest_since_collapse_ = is_collapse ? level : lowest;
  if (is_collapse && ++collapses_ > kMostCollapsesByCorruption) keeps_collapsing_ = true;
}

double LossRecord::median_of_last(std::size_t count) const {
  std::array<double, kLatest> finite{};
  std::size_t found = 0;
  for (std::size_t i = count_ - std::min(count_, count); i < count_; ++i) {
    const double loss = latest_[i % kLatest].value;
    if (std::isfinite(loss)) finite[found++] = detail::bounded(loss);
  }
  return found == 0 ? 0 : detail::median(finite.data(), found);
}

void LossRecord::Loss::store(Archive& archive) {
  archive.count("update", update);
  archive.field("value", value);
}

void LossRecord::store(Archive& archive) {
  auto count = static_cast<std::int64_t>(count_);
  archive.count("count", count);
  if (archive.loading()) count_ = static_cast<std::size_t>(count);
  archive.field("latest", latest_);
  if (archive.loading()) earlier_.fill(std::numeric_limits<double>::quiet_NaN());
  archive.finite("untrained", untrained_);
  archive.count("fell_at", fell_at_);
  archive.finite("highest_sound", highest_sound_);
  archive.finite("lowest", lowest_);
  archive.finite("highest_since_lowest", highest_since_lowest_);
}

}  // namespace paceline
