#include "paceline/control/controller.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"
#include "inlining.hpp"

namespace paceline {
namespace {

std::string text_of_search(const PeakSearch& search, const std::string& rules) {
  std::string text = search.steps() ? std::to_string(*search.steps()) : rules.empty() ? "" : "None";
  text += rules;
  if (search.ceiling())
    text += (text.empty() ? "ceiling=" : ", ceiling=") + number_text(*search.ceiling());
  return "auto(" + text + ")";
}

}  // namespace

Controller::Controller(Schedule schedule, std::vector<Rule> rules)
    : run_(std::move(schedule)),
      rules_(std::move(rules)),
      progress_(rules_.size()),
      diagnostics_(rules_),
      rolls_back_(
          std::any_of(rules_.begin(), rules_.end(), std::mem_fn(&Rule::acts_by<Rollback>))) {
  checked_count("Controller: the number of rules", static_cast<std::int64_t>(rules_.size()), 0,
                kMaxRules);
}

Controller::Controller(PeakSearch search, std::vector<Rule> rules)
    : Controller(search.schedule(), std::move(rules)) {
  search_ = std::move(search);
  diagnostics_.await_loss();
}

double Controller::advance(std::optional<double> loss, std::int64_t by, Gradients gradients) {
  Update made = move_on(by);
  made.loss = loss;
  made.gradients = gradients;
  take_loss(made);
  return finish_change();
}

double Controller::skip(std::optional<double> loss) {
  Update skipped = count_skip();
  skipped.loss = loss;
  take_loss(skipped);
  return finish_change();
}

double Controller::end_epoch(std::optional<double> mean_loss, std::int64_t first_update) {
  checked_count("first_update", first_update, 0, updates_);
  const Update epoch{first_update, step(), 1, rate(), false, false, mean_loss, {}};
  run_.move_to(step() + 1);
  diagnostics_.stepped(run_, epoch.rate);
  stop_if_search_has_ended();
  if (mean_loss && !is_on_trial()) feed_epoch_mean(epoch, *mean_loss);
  return finish_change();
}

DeferredUpdate& Controller::defer(std::int64_t by, bool is_skipped) {
  deferred.updates.push_back({is_skipped ? count_skip() : move_on(by)});
  finish_change();
  return deferred.updates.back();
}

void Controller::deliver() {
  while (!deferred.updates.empty() && deferred.updates.front().is_sent) {
    DeferredUpdate source = deferred.updates.front();
    deferred.updates.pop_front();
    if (source.must_be_undone) undo(source);
    take_loss(source);
    if (source.then_rose) tell_of_rise(true);
    finish_change();
  }
}

double Controller::observe(std::string_view metric, double value) {
  if (metric == kLoss) {
    take_loss({updates_, step(), 0, rate(), false, false, value, {}});
    return finish_change();
  }
  if (is_on_trial()) return rate();  // It may be of weights that will not be kept.
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].metric() != metric) continue;
    Progress& progress = progress_[i];
    const std::int64_t previous = std::exchange(progress.last_update, updates_);
    progress.widest_spacing = std::max(progress.widest_spacing, updates_ - previous);
    // The first value after a rollback may still average over updates that were undone.
    if (rules_[i].watches_for_trouble() && previous < progress.first_update) continue;
    feed_score(
        i, {updates_, step(), value, rate(), rate(), updates_ - previous, rules_[i].is_held_out()});
  }
  return finish_change();
}

double Controller::apply(const Action& action) {
  perform(action, {{}, {}, updates_});
  return finish_change();
}

double Controller::pin(std::optional<double> rate) {
  const bool was_held = run_.is_held();
  run_.pin(rate);
  wake_steering_rules(was_held);
  return finish_change();
}

double Controller::apply_overrides(const Overrides& overrides) {
  const bool was_held = run_.is_held();
  run_.apply_overrides(overrides);
  wake_steering_rules(was_held);
  return finish_change();
}

double Controller::seek(std::int64_t step) {
  run_.move_to(checked_count("seek: step", step, 0));
  return finish_change();
}

double Controller::cool_down(double share) {
  run_.cool_down(share);
  return finish_change();
}

void Controller::reset() { become(unstarted()); }

void Controller::assume_mode(std::string_view metric, Mode mode) {
  for (Rule& rule : rules_) {
    if (ticks() == 0 && rule.metric() == metric && !rule.watches_loss()) rule.assume_mode(mode);
  }
}

bool Controller::watches(std::string_view metric) const {
  if (search_ && metric == kLoss) return true;
  return std::any_of(rules_.begin(), rules_.end(),
                     [&](const Rule& rule) { return rule.metric() == metric; });
}

std::string Controller::text() const {
  std::string rules;
  for (const Rule& rule : rules_) rules += ", " + rule.text();
  return search_ ? text_of_search(*search_, rules)
                 : "Controller(" + schedule().text() + rules + ")";
}

std::string Controller::schedule_text() const {
  return search_ ? text_of_search(*search_, "") : schedule().text();
}

Update Controller::move_on(std::int64_t by) {
  if (by < 0 || by > kMaxCount) checked_count("by", by, 0);
  const Update made{updates_, step(), by, rate(), false, false, {}, {}};
  run_.move_to(step() + by);
  diagnostics_.updated();
  if (!counts_epochs_) diagnostics_.stepped(run_, made.rate);
  ++updates_;
  stop_if_search_has_ended();
  return made;
}

void Controller::stop_if_search_has_ended() {
  if (search_ && search_->end() && step() >= *search_->end()) Stop().perform(run_, {});
}

Update Controller::count_skip() {
  ++skipped_;
  diagnostics_.skipping(run_);
  return {updates_, step(), 0, rate(), true, false, {}, {}};
}

// The counts become what they would be, had the skip been known at once.
PACELINE_NOINLINE void Controller::undo(DeferredUpdate& update) {
  const auto lowered = [](std::int64_t& count, std::int64_t by) {
    count = std::max<std::int64_t>(count - by, 0);
  };
  update.is_skipped = true;
  ++skipped_;
  lowered(updates_, 1);
  run_.move_to(std::max<std::int64_t>(step() - update.by, 0));
  run_.take_rise();  // A step back along a decay is no restart.
  for (DeferredUpdate& later : deferred.updates) {
    lowered(later.index, 1);
    lowered(later.step, update.by);
  }
  for (Progress& progress : progress_) {
    lowered(progress.first_update, progress.first_update > update.index);
    lowered(progress.last_update, progress.last_update > update.index);
  }
  diagnostics_.skipped_late(run_, update.index);
}

void Controller::take_loss(const Update& source) {
  count_drops(source);
  if (awaits_restoration()) return;
  count_outcome(source);
  if (!source.loss) {
    diagnostics_.loss_is_missing(run_);
  } else if (guard_.holds_old_weights || (guard_.trial && guard_.trial->comparison)) {
    take_loss_on_trial(*source.loss);
  } else {
    diagnostics_.loss_came(run_, *source.loss);
    if (rolls_back_) guard_.losses.add(source.index, *source.loss);
    if (!guard_.trial) feed_rules(source, *source.loss);
    if (guard_.queue.has_any()) open_trial_if_due();
  }
  if (guard_.failed_in_a_row > 0) act_if_stuck();
  if (!held_decisions_.empty()) carry_out_held_decisions();
}

void Controller::feed_rules(const Update& source, double loss) {
  if (search_ && !counts_epochs_) feed_search(source, loss);
  const auto takes_it = [&](const Rule& rule) {
    if (!rule.watches_loss() || takes_epoch_means(rule)) return false;
    return !source.is_skipped || rule.detector().sees_skipped_updates();
  };
  if (source.is_skipped && std::none_of(rules_.begin(), rules_.end(), takes_it)) return;
  const bool nonfinite = !std::isfinite(loss);
  if (nonfinite && !in_nonfinite_run_) run_.record("nonfinite", {kLoss, loss, {}});
  in_nonfinite_run_ = nonfinite;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (takes_it(rules_[i]) && source.index >= progress_[i].first_update) {
      feed(i, {source.index, source.step, loss, source.rate, rate()});
    }
  }
}

void Controller::feed_epoch_mean(const Update& epoch, double mean_loss) {
  if (search_) feed_search(epoch, mean_loss);
  const std::int64_t updates_in_epoch = updates_ - epoch.index;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    // If the epoch had a rollback, its mean may be of updates that were undone.
    if (takes_epoch_means(rules_[i]) && epoch.index >= progress_[i].first_update) {
      feed_score(i, {epoch.index, epoch.step, mean_loss, epoch.rate, rate(), updates_in_epoch});
    }
  }
}

bool Controller::takes_epoch_means(const Rule& rule) const {
  return counts_epochs_ && rule.watches_loss() && !rule.watches_for_trouble();
}

bool Controller::is_asleep(const Rule& rule) const {
  return rule.changes_rate() && (run_.is_held() || (search_ && search_->is_searching()));
}

void Controller::feed(std::size_t index, const Observation& seen) {
  Rule& rule = rules_[index];
  if (is_asleep(rule)) return;
  if (progress_[index].cooldown_left > 0) {
    --progress_[index].cooldown_left;
    return rule.detector().overlook(seen.value);
  }
  diagnostics_.feeding(run_, rule, index, seen.step);
  const Finding finding = rule.detector().feed(seen);
  if (finding.fired) act(index, seen, finding);
}

PACELINE_NOINLINE void Controller::act(std::size_t index, const Observation& seen,
                                       const Finding& finding) {
  Rule& rule = rules_[index];
  rule.detector().restart();
  progress_[index].cooldown_left = rule.cooldown();
  const Alarm alarm{index, onset_for(index, finding.since), seen.value};
  if (handles_alarm(alarm)) return;
  if (must_hold_decision_of(rule)) return hold_decision(alarm);
  carry_out(alarm);
}

void Controller::carry_out(const Alarm& alarm) {
  const Rule& rule = rules_[alarm.rule];
  const Cause cause{rule.metric(), alarm.value, alarm.onset};
  const double scale_before = run_.effect<Cut>().scale;
  if (!rule.action() || !perform(*rule.action(), cause)) {
    if (!(stopped() && rule.acts_by<Stop>())) run_.record("plateau", cause);
  } else if (rule.changes_rate()) {
    progress_[alarm.rule].first_update = updates_;
    if (rule.acts_by<Cut>() && run_.effect<Cut>().scale < scale_before) note_cut_by(rule);
  } else if (stopped() && rule.watches_for_trouble()) {
    stopped_for_trouble_since_ = cause.since;
  }
}

bool Controller::perform(const Action& action, const Cause& cause) {
  if (std::holds_alternative<Rollback>(action)) lift_cuts_since(cause.since.value_or(0));
  const bool changed =
      std::visit([&](const auto& given) { return given.perform(run_, cause); }, action);
  forget_abandoned();
  return changed;
}

void Controller::forget_abandoned() {
  const auto since = std::exchange(run_.abandoned_since, {});
  if (!since) return;
  run_.effect<Rollback>().has_host = abilities_.has_weights;
  reset_guard(*since);
  deferred.updates.clear();
  in_nonfinite_run_ = false;
  if (search_ && search_->forget(step()).replanned) run_.replan(search_->schedule());
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    rules_[i].detector().forget(*since);
    progress_[i].first_update = updates_;
  }
}

// Losses that are still on their way from under a pin say nothing about the plan's rate.
void Controller::wake_steering_rules(bool was_held) {
  if (!was_held || run_.is_held()) return;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].changes_rate()) progress_[i].first_update = updates_;
  }
}

double Controller::finish_change() {
  if (run_.take_rise()) {
    tell_of_rise(false);
    if (deferred.updates.empty()) {
      tell_of_rise(true);
    } else {
      deferred.updates.back().then_rose = true;
    }
  }
  return rate();
}

void Controller::tell_of_rise(bool on_loss) {
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].watches_loss() != on_loss) continue;
    rules_[i].detector().rate_rose();
    diagnostics_.restarting(rules_[i], i);
  }
}

Controller Controller::unstarted() const {
  Controller fresh = search_ ? Controller(PeakSearch(search_->steps(), search_->ceiling()), rules_)
                             : Controller(schedule(), rules_);
  for (Rule& rule : fresh.rules_) rule.detector().reset();
  if (run_.refuses_negative_rates()) fresh.refuse_negative_rates();
  return fresh;
}

void Controller::become(Controller other) {
  other.host.origin = host.origin;
  other.host.on_manual_change = host.on_manual_change;
  other.host.tuned = host.tuned;
  other.search_fallback_ = search_fallback_;
  other.counts_epochs_ = counts_epochs_;
  other.set_host_abilities(abilities_);
  *this = std::move(other);
}

}  // namespace paceline
