// How a guarded Controller feeds a score, such as `val_loss`, to rules that steer or stop a run.
//
// Ruined weights must not use up a rule's patience, and so cut the rate or stop the run before the
// rescue. So a score is held while the weights are suspected. A rollback discards it, and otherwise
// it counts late. Nor does a score count against weights that are making up undone updates.
#include <algorithm>

#include "paceline/control/controller.hpp"

namespace paceline {

void Controller::feed_score(std::size_t index, const Observation& seen) {
  Rule& rule = rules_[index];
  if (!rolls_back_ || !abilities_.has_weights || rule.watches_for_trouble()) {
    feed(index, seen);
  } else if (is_making_up_updates()) {
    rule.detector().overlook(seen.value);
  } else if (suspects_weights() || !held_scores_.empty()) {
    held_scores_.push_back({index, seen});
  } else {
    feed(index, seen);
  }
}

void Controller::feed_held_scores() {
  while (!held_scores_.empty() && !suspects_weights()) {
    HeldScore held = held_scores_.front();
    held_scores_.pop_front();
    held.seen.rate_now = rate();
    feed(held.rule, held.seen);
  }
}

// Deferred losses are not looked at, since they differ between the ranks.
bool Controller::suspects_weights() const {
  if (is_on_trial()) return true;
  if (run_.effect<Rollback>().allows_rises_of(kLoss)) return false;
  return std::any_of(rules_.begin(), rules_.end(), [](const Rule& rule) {
    return rule.watches_loss() && rule.acts_by<Rollback>() && rule.detector().trouble_since();
  });
}

bool Controller::is_making_up_updates() const {
  const std::optional<std::int64_t> onset = run_.effect<Rollback>().last_onset;
  const std::optional<std::size_t> guard = guarding_rule();
  if (!onset || !guard || !rules_[*guard].watches_for_trouble()) return false;
  const std::int64_t rolled_back_at = progress_[*guard].first_update;
  return updates_ - rolled_back_at <= rolled_back_at - *onset;
}

}  // namespace paceline
