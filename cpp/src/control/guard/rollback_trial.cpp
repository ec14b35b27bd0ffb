#include "paceline/control/guard/rollback_trial.hpp"

#include <cmath>
#include <utility>

#include "stats/robust.hpp"

namespace paceline {
namespace {

constexpr std::size_t kEarlyLosses = 3;  // The fewest that can be clearly lower.

double median_of(std::vector<double> values) {
  return detail::median(values.data(), values.size());
}

}  // namespace

RollbackTrial::RollbackTrial(std::vector<double> current, Terms terms)
    : current_(std::move(current)), terms_(terms) {
  const double factor = std::pow(terms.current_factor_per_update, kOldLosses);
  for (double& loss : current_) loss = detail::comparable(factor * loss);
}

RollbackTrial::Verdict RollbackTrial::add(double loss) {
  loss = detail::comparable(loss);
  if (is_rechecking_) {
    recheck_.push_back(loss);
    return judge_recheck();
  }
  old_.push_back(loss);
  for (const double current : current_) {
    if (loss > current) lost_pairs_ += 1;
    if (loss == current) lost_pairs_ += 0.5;
  }
  return judge_old_weights();
}

bool RollbackTrial::do_old_weights_lead() const {
  const double share_done = static_cast<double>(old_.size()) / kOldLosses;
  return lost_pairs_ <= share_done * most_lost_pairs() && have_old_weights_mended_rise();
}

bool RollbackTrial::is_won_by_first_loss() const {
  return has_evidence() && terms_.winning_first_loss && old_.front() <= *terms_.winning_first_loss;
}

RollbackTrial::Verdict RollbackTrial::judge_old_weights() {
  if (is_won_by_first_loss()) return Verdict::old_weights_win;
  if (current_.empty() || lost_pairs_ > most_lost_pairs()) return Verdict::current_weights_win;
  if (terms_.old_may_win_early && old_.size() == kEarlyLosses &&
      lost_pairs_ <= half_of_pairs(kEarlyLosses) - clear_margin(kEarlyLosses)) {
    return after_old_weights_win();
  }
  return old_.size() < kOldLosses ? Verdict::undecided : after_old_weights_win();
}

RollbackTrial::Verdict RollbackTrial::after_old_weights_win() {
  if (!have_old_weights_mended_rise()) return Verdict::current_weights_win;
  if (!terms_.rechecks_current) return Verdict::old_weights_win;
  is_rechecking_ = true;
  return Verdict::recheck_current;
}

bool RollbackTrial::have_old_weights_mended_rise() const {
  if (!terms_.level_to_regain) return true;
  return median_of(old_) <= 0.5 * *terms_.level_to_regain + 0.5 * median_of(current_);
}

// If the current weights now do about as well as the old ones did, the fall was the data's doing.
RollbackTrial::Verdict RollbackTrial::judge_recheck() const {
  if (recheck_.size() < kRecheckLosses) return Verdict::undecided;
  const double midway = 0.5 * median_of(current_) + 0.5 * median_of(old_);
  return median_of(recheck_) > midway ? Verdict::old_weights_win : Verdict::current_weights_win;
}

double RollbackTrial::most_lost_pairs() const {
  return half_of_pairs(kOldLosses) - clear_margin(kOldLosses);
}

double RollbackTrial::half_of_pairs(std::size_t old_count) const {
  return static_cast<double>(old_count * current_.size()) / 2;
}

// The Mann-Whitney test: between equal weights, half of the pairs are lost, with this variance.
double RollbackTrial::clear_margin(std::size_t old_count) const {
  const std::size_t pairs = old_count * current_.size();
  const double variance = static_cast<double>(pairs * (old_count + current_.size() + 1)) / 12;
  return kClearDeviations * std::sqrt(variance);
}

}  // namespace paceline
