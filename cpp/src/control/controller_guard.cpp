// How a Controller answers a blow-up. It takes the cheapest remedy that works:
//
//   A few losses or gradients are not finite    nothing more: the host has dropped those updates
//   The weights are not finite                  the rule's action
//   No update has landed for a long while       the rule's action
//   The loss has risen                          a rollback, if the old weights win a trial
//   It rises again after each rollback          nothing: that is how this run behaves
//
// Only a host that has the weights can check them or hold a trial. With any other, a rule acts at
// once. Nor is there a trial for another metric than the loss, or while `auto` is searching.
//
// For example, with new data from update 1,000: Divergence fires at 1,060, the snapshot from 960
// loses its trial in three updates, and there is a "shift" event. Corrupt data would look the same
// while it lasts, so that snapshot is tried again at about 1,130, 1,260 and 1,520. guard/ has the
// parts: RollbackTrial judges a trial, TrialQueue says when one is due, and LossRecord knows the
// untrained level, which is the run's first loss give or take a tenth.
//
// The old weights usually must rank clearly below the current ones. `terms_of_trial` makes that
// easier or harder:
//
//   After a lost trial, or if the loss keeps collapsing    they must also undo half of the rise
//   The loss had fallen, and stays at its untrained level  3 losses of the old may decide
//   The current weights are no better than untrained ones  one loss of the old may decide
#include <algorithm>
#include <cmath>
#include <limits>

#include "inlining.hpp"
#include "paceline/control/controller.hpp"
#include "paceline/detectors/non_finite.hpp"

namespace paceline {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A run is stuck after so many updates in a row have not landed. A gradient scaler that starts at
// 2^32 may need as many to find its scale.
constexpr std::int64_t kStuckUpdates = 32;

double sign_for(const Rule& rule) {
  return sign_of(rule.detector().direction().value_or(Mode::min));
}

}  // namespace

std::int64_t Controller::dropped() const {
  std::int64_t count = guard_.dropped;
  for (const DeferredUpdate& update : deferred.updates) {
    count = std::min(count + update.gradients.dropped, kMaxCount);
  }
  return count;
}

// Updates that do not land.

void Controller::count_drops(const Update& source) {
  if (source.gradients.dropped == 0) return;
  guard_.dropped = std::min(guard_.dropped + source.gradients.dropped, kMaxCount);
  has_new_drops_ = true;
}

void Controller::count_outcome(const Update& source) {
  if (has_failed(source)) return count_failure(source);
  guard_.failed_in_a_row = 0;
  guard_.has_updated_since_rollback = true;
}

bool Controller::has_failed(const Update& source) const {
  if (source.is_skipped) return true;
  if (source.gradients.checked > 0) return source.gradients.dropped >= source.gradients.checked;
  // Nothing is known of its gradient, and a rule may leave this loss to a check of the weights.
  return abilities_.has_weights && source.loss && !std::isfinite(*source.loss);
}

PACELINE_NOINLINE void Controller::count_failure(const Update& source) {
  if (guard_.failed_in_a_row == 0) guard_.first_failed = source.index;
  guard_.failed_in_a_row = std::min(guard_.failed_in_a_row + 1, kMaxCount);
  if (source.gradients.dropped > 0) diagnostics_.dropping(run_, guard_.failed_in_a_row);
}

PACELINE_NOINLINE void Controller::act_if_stuck() {
  const std::optional<std::size_t> index = guarding_rule();
  if (!index || stopped()) return;
  const auto* const counter = dynamic_cast<const NonFinite*>(&rules_[*index].detector());
  if (guard_.failed_in_a_row < std::max(kStuckUpdates, counter ? counter->count() : 0)) return;
  // The weights may have been growing before that. Deferred losses are not looked at, since they
  // differ between the ranks.
  const std::optional<std::int64_t> suspected = rules_[*index].detector().trouble_since();
  Cause cause{"gradient", kNan, std::min(guard_.first_failed, suspected.value_or(kMaxCount))};
  if (!guard_.has_updated_since_rollback) cause.trouble = Trouble::still_stuck;
  perform_guards_action(*index, cause);
}

// Alarms.

PACELINE_NOINLINE bool Controller::handles_alarm(const Alarm& alarm) {
  Rule& rule = rules_[alarm.rule];
  if (!rule.watches_for_trouble()) return false;
  if (std::isfinite(*alarm.value)) {
    if (!rule.acts_by<Rollback>()) return false;
    answer_rise(alarm);
    return true;
  }
  if (!checks_weights_for(rule)) return false;
  // Losses that grew until they overflowed have shown that the weights are at fault.
  if (guard_.failed_in_a_row > 0 && guard_.losses.exploded_before_nans()) return false;
  rule.detector().forget_non_finite();
  if (!guard_.non_finite_alarm) guard_.non_finite_alarm = alarm;
  return true;
}

// Where every update lands, a `Stop` or a `NonFinite` takes a NaN loss at its word.
bool Controller::checks_weights_for(const Rule& rule) const {
  if (!abilities_.has_weights || !rule.watches_loss()) return false;
  if (abilities_.drops_updates) return rule.acts_by<Rollback>() || rule.acts_by<Stop>();
  return rule.acts_by<Rollback>() && !dynamic_cast<const NonFinite*>(&rule.detector());
}

void Controller::answer_rise(const Alarm& alarm) {
  const Rule& rule = rules_[alarm.rule];
  const Rollback& rollback = std::get<Rollback>(*rule.action());
  const Cause cause{rule.metric(), alarm.value, alarm.onset, Trouble::finite_rise};
  const bool is_searching = search_ && search_->is_searching();
  if (run_.effect<Rollback>().allows_rises_of(rule.metric())) {
    accept_level(alarm.rule);
  } else if (rollback.is_futile(run_, alarm.onset)) {
    run_.effect<Rollback>().allow_rises(run_, cause);
    accept_level(alarm.rule);
    guard_.queue.clear();
  } else if (!abilities_.has_weights || !rule.watches_loss() || is_searching) {
    perform(rollback, cause);
  } else if (guard_.queue.must_wait(updates_) && !guard_.losses.has_exploded()) {
    guard_.queue.postpone(alarm);
    accept_level(alarm.rule);
  } else {
    open_trial(alarm);
  }
}

void Controller::accept_level(std::size_t index) {
  Rule& rule = rules_[index];
  const double level = rule.watches_loss() ? guard_.losses.accept_level() : 0;
  rule.detector().accept_level(sign_for(rule) * level);
}

// Trials.

void Controller::open_trial(const Alarm& alarm) {
  if (is_on_trial()) return;  // Another rule has fired on the same loss.
  guard_.trial = {alarm, std::nullopt};
  guard_.trial_task = GuardTask::try_old_weights;
}

PACELINE_NOINLINE void Controller::open_trial_if_due() {
  if (is_on_trial() || stopped()) return;
  if (guard_.losses.keeps_collapsing()) guard_.queue.drop_retrials();
  open_queued_trial(guard_.queue.take_due(updates_, guard_.losses));
}

void Controller::open_last_retrial() {
  if (is_on_trial() || stopped()) return;
  open_queued_trial(guard_.queue.take_last_retrial(updates_));
}

// Its event gives today's loss, and not the one that the rule fired on.
void Controller::open_queued_trial(std::optional<Alarm> alarm) {
  if (!alarm) return;
  alarm->value = guard_.losses.last();
  open_trial(*alarm);
}

void Controller::try_suspicion(std::size_t unshared) {
  if (is_on_trial() || !abilities_.has_weights) return;
  // There is no time to see whether this collapse passes, as each before it has.
  if (guard_.losses.keeps_collapsing() && !guard_.losses.has_exploded()) return;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (!rules_[i].watches_loss() || !rules_[i].acts_by<Rollback>()) continue;
    const std::optional<std::int64_t> onset = suspicion_of(i, false, unshared);
    if (onset) return open_trial({i, *onset, std::nullopt});
  }
}

PACELINE_NOINLINE void Controller::take_loss_on_trial(double loss) {
  // With a task, the host has yet to change the weights.
  if (!guard_.trial || guard_.trial_task != GuardTask::none) return;
  const double sign = sign_for(rules_[guard_.trial->alarm.rule]);
  switch (guard_.trial->comparison->add(sign * loss)) {
    case RollbackTrial::Verdict::undecided:
      break;
    case RollbackTrial::Verdict::recheck_current:
      guard_.trial_task = GuardTask::return_to_current;
      break;
    case RollbackTrial::Verdict::old_weights_win:
      keep_old_weights();
      break;
    case RollbackTrial::Verdict::current_weights_win:
      keep_current_weights();
      break;
  }
}

void Controller::keep_old_weights() {
  const Alarm alarm = guard_.trial->alarm;
  const Rule& rule = rules_[alarm.rule];
  // A copy, since the rollback closes the trial.
  const std::optional<RollbackTrial> comparison = guard_.trial->comparison;
  // Weights that won by their first loss have not shown that their update did them no harm.
  const bool have_gained = guard_.holds_old_weights && !comparison->is_won_by_first_loss();
  Cause cause{rule.metric(), alarm.value, alarm.onset, Trouble::finite_rise};
  // Weights that have lost a trial and now win one show that the data has changed in between.
  cause.is_data_at_fault = alarm.is_retrial || guard_.losses.is_data_at_fault();
  perform(*rule.action(), cause);
  if (have_gained) guard_.trial_task = GuardTask::keep_old_weights;
  if (!comparison) return;
  for (const double loss : comparison->old_losses()) guard_.losses.note_restored_loss(loss);
}

void Controller::keep_current_weights() {
  const Alarm alarm = guard_.trial->alarm;
  guard_.queue.note_lost_trial(alarm, updates_, abilities_.updates_at_a_time,
                               may_be_corrupt_data(*guard_.trial));
  end_trial_on_current_weights();
  if (alarm.is_accepted) return;
  accept_level(alarm.rule);
  run_.effect<Rollback>().lift_cut_that_failed(run_, alarm.onset);
  run_.record("shift", {rules_[alarm.rule].metric(), alarm.value, alarm.onset});
}

// A rise is taken for a planned change of data if it comes soon after a rollback for another rise,
// or if the model is learning the new data. A falling loss alone does not show that, since the loss
// also falls when corrupt data ends. So the old weights must also have done worse in the trial.
bool Controller::may_be_corrupt_data(const GuardState::OpenTrial& lost) const {
  const Rollback::Effect& rollbacks = run_.effect<Rollback>();
  const bool is_another_rise = rollbacks.streak.count > 0 && !guard_.losses.is_data_at_fault();
  if (is_another_rise && rollbacks.is_repeat(lost.alarm.onset)) return false;
  const bool is_lower_better = sign_for(rules_[lost.alarm.rule]) > 0;
  const bool is_learning = is_lower_better && guard_.losses.shows_learning();
  return !(is_learning && lost.comparison->did_old_weights_do_worse());
}

void Controller::end_trial_on_current_weights() {
  guard_.trial.reset();
  guard_.trial_task = guard_.holds_old_weights ? GuardTask::return_to_current : GuardTask::none;
}

// The host's part.

void Controller::set_host_abilities(HostAbilities abilities) {
  abilities_ = abilities;
  if (!abilities.has_weights) abandon_trial(trial_onset());
}

// A host that makes several updates in one call can go back only after the last of them. Until then
// its losses are those of weights that are already given up.
bool Controller::awaits_restoration() const {
  return rolls_back_ && abilities_.has_weights && run_.effect<Rollback>().request;
}

// The model may hold the old or the current weights, so the rules learn their level anew.
void Controller::abandon_trial(std::optional<std::int64_t> onset) {
  if (onset) {
    for (Rule& rule : rules_) rule.detector().forget(*onset);
  }
  guard_.queue.clear();
  guard_.close_trial();
}

GuardTask Controller::guard_task() const {
  return guard_.non_finite_alarm ? GuardTask::check_weights : guard_.trial_task;
}

std::optional<std::int64_t> Controller::trial_onset() const {
  return guard_.trial ? std::optional(guard_.trial->alarm.onset) : std::nullopt;
}

void Controller::weights_checked(bool are_finite) {
  const std::optional<Alarm> alarm = std::exchange(guard_.non_finite_alarm, {});
  if (alarm && !are_finite) perform_guards_action(alarm->rule, {kLoss, alarm->value, alarm->onset});
  finish_change();
}

void Controller::old_weights_restored(std::optional<std::int64_t> back_to) {
  if (guard_.trial_task != GuardTask::try_old_weights) return;
  if (!back_to) {
    keep_old_weights();
    finish_change();
    return;
  }
  const Alarm& alarm = guard_.trial->alarm;
  const double sign = sign_for(rules_[alarm.rule]);
  std::vector<double> current = guard_.losses.latest(alarm.onset);
  for (double& loss : current) loss *= sign;
  guard_.trial->comparison.emplace(std::move(current), terms_of_trial(alarm, *back_to));
  guard_.trial_task = GuardTask::none;
  guard_.holds_old_weights = true;
}

RollbackTrial::Terms Controller::terms_of_trial(const Alarm& alarm, std::int64_t back_to) const {
  const LossRecord& losses = guard_.losses;
  const bool rises_by_design = guard_.rises_by_design();
  RollbackTrial::Terms terms;
  terms.rechecks_current = rises_by_design;
  // The other terms hold only where a lower loss is better.
  if (sign_for(rules_[alarm.rule]) < 0) return terms;
  terms.current_factor_per_update = losses.factor_per_update();
  terms.old_may_win_early = losses.is_dead();
  if (rises_by_design && !alarm.is_accepted) terms.level_to_regain = losses.lowest();
  if (!rises_by_design && has_nothing_to_lose(alarm.onset, back_to)) {
    terms.winning_first_loss = losses.top_of_untrained_level();
  }
  return terms;
}

// New data can take a loss back to its untrained level too. But that is no reason to keep weights
// that do no better than untrained ones, and it hardly comes just after a rescue.
bool Controller::has_nothing_to_lose(std::int64_t onset, std::int64_t back_to) const {
  const LossRecord& losses = guard_.losses;
  if (losses.is_data_at_fault()) return false;
  // A fine-tune learns although its loss stays near its first, so later weights may be worth much.
  if (!losses.has_fallen()) return back_to == 0 && losses.is_worse_than_untrained();
  if (losses.was_untrained_after(back_to)) return losses.has_lost_all();
  return losses.is_dead() && run_.effect<Rollback>().is_repeat(onset);
}

void Controller::trial_weights_settled() {
  if (guard_.trial_task == GuardTask::try_old_weights) return;
  guard_.trial_task = GuardTask::none;
  guard_.holds_old_weights = false;
}

// After any rollback, whatever asked for it.
void Controller::reset_guard(std::int64_t onset) {
  has_new_drops_ |= dropped() != guard_.dropped;
  guard_.dropped = dropped();
  guard_.failed_in_a_row = 0;
  guard_.has_updated_since_rollback = false;
  guard_.losses.forget_latest();
  held_decisions_.clear();
  guard_.queue.note_rollback(onset);
  guard_.close_trial();
}

}  // namespace paceline
