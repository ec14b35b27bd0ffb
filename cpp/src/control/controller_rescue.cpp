// How a guarded Controller keeps its other rules from acting on what a rescue will undo.
//
// Ruined weights must not cut the rate or end the run before the rescue. So a rule's decision is
// held while the weights are in doubt. A rollback discards it, and otherwise it is carried out
// late. A cut that could not wait is lifted by the rollback. Nor does a score, such as `val_loss`,
// count against weights that are making up the updates that a rollback undid.
#include <algorithm>

#include "paceline/control/controller.hpp"

namespace paceline {

void Controller::rollback_done(std::int64_t back_to) {
  const std::int64_t undone = updates_ - std::clamp<std::int64_t>(back_to, 0, updates_);
  guard_.made_up_at = std::min(updates_ + undone, kMaxCount);
  guard_.losses.note_restored_updates(back_to);
}

bool Controller::is_rescuing() const {
  return is_making_up_updates() || guard_.queue.awaits_first_retrials();
}

bool Controller::is_making_up_updates() const {
  return awaits_restoration() || (guard_.made_up_at && updates_ <= *guard_.made_up_at);
}

void Controller::feed_score(std::size_t index, const Observation& seen) {
  Rule& rule = rules_[index];
  if (waits_for_guard(rule) && is_making_up_updates()) {
    rule.detector().overlook(seen.value);
  } else {
    feed(index, seen);
  }
}

bool Controller::waits_for_guard(const Rule& rule) const {
  if (!rolls_back_ || !abilities_.has_weights || rule.watches_for_trouble()) return false;
  return rules_[*guarding_rule()].watches_for_trouble();
}

bool Controller::would_end_run(const Rule& rule) const {
  if (rule.acts_by<Cut>()) return std::get<Cut>(*rule.action()).would_stop(run_);
  return rule.acts_by<Stop>() || rule.acts_by<Anneal>();
}

// A retrial may be far off, and a healthy run needs its cuts on time. So only the run's end waits
// for one. A cut by a rule on each update's loss never waits: noise can make healthy weights
// suspect for a few updates, and a later cut would change that run's result.
bool Controller::must_hold_decision_of(const Rule& rule) const {
  if (!rule.action() || !waits_for_guard(rule)) return false;
  if (would_end_run(rule)) return suspects_weights() || guard_.queue.awaits_first_retrials();
  const bool watches_score = !rule.watches_loss() || takes_epoch_means(rule);
  return watches_score && suspects_weights();
}

// A rule may fire at each update, and one decision that ends the run is enough.
void Controller::hold_decision(const Alarm& decision) {
  const auto is_of_same_rule = [&](const Alarm& held) { return held.rule == decision.rule; };
  const bool is_repeat =
      std::any_of(held_decisions_.begin(), held_decisions_.end(), is_of_same_rule);
  if (!is_repeat || !would_end_run(rules_[decision.rule])) held_decisions_.push_back(decision);
}

void Controller::carry_out_held_decisions() {
  const auto is_free = [&](const Alarm& held) { return !must_hold_decision_of(rules_[held.rule]); };
  while (true) {
    const auto first_free = std::find_if(held_decisions_.begin(), held_decisions_.end(), is_free);
    if (first_free == held_decisions_.end()) return;
    const Alarm decision = *first_free;
    held_decisions_.erase(first_free);
    if (!is_asleep(rules_[decision.rule])) carry_out(decision);
  }
}

void Controller::note_cut_by(const Rule& rule) {
  if (!waits_for_guard(rule) || !(suspects_weights() || guard_.queue.has_any())) return;
  doubtful_cuts_.push_back({updates_, std::get<Cut>(*rule.action()).factor()});
}

// An anneal that has begun since goes on from the rate at which it began.
void Controller::lift_cuts_since(std::int64_t onset) {
  double& scale = run_.effect<Cut>().scale;
  const auto is_undone = [&](const DoubtfulCut& cut) { return cut.update >= onset; };
  for (const DoubtfulCut& cut : doubtful_cuts_) {
    if (is_undone(cut)) scale = std::min(scale / cut.factor, 1.0);
  }
  doubtful_cuts_.erase(std::remove_if(doubtful_cuts_.begin(), doubtful_cuts_.end(), is_undone),
                       doubtful_cuts_.end());
}

// Deferred losses are not looked at, since they differ between the ranks.
bool Controller::suspects_weights() const {
  if (is_on_trial() || guard_.non_finite_alarm) return true;
  if (run_.effect<Rollback>().allows_rises_of(kLoss)) return guard_.failed_in_a_row > 0;
  return std::any_of(rules_.begin(), rules_.end(), [](const Rule& rule) {
    return rule.watches_loss() && rule.acts_by<Rollback>() && rule.detector().trouble_since();
  });
}

}  // namespace paceline
