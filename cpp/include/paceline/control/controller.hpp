#pragma once

#include <functional>

#include "paceline/control/deferred_losses.hpp"
#include "paceline/control/diagnostics.hpp"
#include "paceline/control/guard/guard_state.hpp"
#include "paceline/control/rate_state.hpp"
#include "paceline/control/rule.hpp"
#include "paceline/search/peak_search.hpp"

namespace paceline {

inline constexpr std::size_t kMaxRules = 1000;

using ControllerState = Value;

// What a host keeps with a controller, which outlives any one of its runs.
struct HostRecord {
  bool is_driven = false;  // The last to move it was a trainer, and not the program.
  std::shared_ptr<const ControllerState> origin;  // Its state before that trainer began.

  // The actions and pins that the program has applied since the update `manual_tick`.
  std::vector<std::variant<Action, std::optional<double>>> manual_changes;
  std::int64_t manual_tick = 0;

  // Called after the program has changed it, and told whether that was by a load or a reset.
  std::function<void(bool)> on_manual_change;

  // What `tune` knows of a plan that it made. Only the bindings look inside.
  std::shared_ptr<void> tuned;
};

// A schedule, the rules that watch the run, and all the state of both. One thread at a time.
// A call that throws std::invalid_argument has changed nothing.
class Controller {
 public:
  explicit Controller(Schedule schedule, std::vector<Rule> rules = {});

  // Its schedule is the search's, and changes as the search learns.
  explicit Controller(PeakSearch search, std::vector<Rule> rules = {});

  // The rate for the next update, which is at step() on the schedule.
  double rate() const { return run_.rate(); }
  std::int64_t step() const { return run_.step(); }
  std::int64_t updates() const { return updates_; }
  std::int64_t skipped() const { return skipped_; }
  std::int64_t ticks() const { return updates_ + skipped_; }  // The updates made or skipped.
  std::int64_t dropped() const;  // The updates that the host has dropped, as far as is known.
  bool stopped() const { return run_.stopped(); }

  // One update is done, and the step moves `by`. Feeds the rules on the loss; returns the next
  // rate.
  double advance(std::optional<double> loss = std::nullopt, std::int64_t by = 1,
                 Gradients gradients = {});

  // A gradient scaler skipped an update. Nothing moves, and few rules see its loss.
  double skip(std::optional<double> loss);

  // Feeds the rules on `metric`, and returns the rate.
  double observe(std::string_view metric, double value);

  // For a step that counts epochs, in a run whose guard needs each update's loss. The host then
  // calls advance() with `by` 0, which feeds only the rules on blow-ups. The setting is not stored,
  // and outlasts load() and reset().
  void set_counts_epochs(bool counts_epochs) { counts_epochs_ = counts_epochs; }
  // Moves the step by 1, and feeds the search and the other rules on the loss with the mean loss of
  // the updates from `first_update` on.
  double end_epoch(std::optional<double> mean_loss, std::int64_t first_update);

  // advance() and skip() in two halves, for losses that arrive late. defer() moves on, and returns
  // the update's entry for the host to complete. deliver() feeds the rules with those that are
  // sent. A decision takes effect when it is made.
  DeferredUpdate& defer(std::int64_t by, bool is_skipped);
  void deliver();
  DeferredLosses deferred;  // A load and a rollback empty it.

  double apply(const Action& action);
  double pin(std::optional<double> rate);
  double seek(std::int64_t step);  // Moves to a step without feeding any rule.
  double apply_overrides(
      const Overrides& overrides);  // Applying the same ones again changes nothing.
  double cool_down(double share);   // So much of a deadline's cooldown is left.
  void reset();                     // To step 0, with nothing seen or decided.

  // The update from before which a Rollback wants the weights, once for each request.
  std::optional<std::int64_t> take_rollback() {
    return std::exchange(run_.effect<Rollback>().request, {});
  }

  // What `auto` can do if its search finds no fall: whether the host can restore the starting
  // weights, and the optimizer's own rate. It is not stored, and outlasts load() and reset().
  void set_search_fallback(bool can_restore, std::optional<double> own_rate);

  // The abilities are not stored, and outlast load() and reset().
  void set_host_abilities(HostAbilities abilities);

  // What the host must do before the next update, and its report on each task.
  GuardTask guard_task() const;
  void weights_checked(bool are_finite);
  // `back_to` is their count of updates, or 0 to try them on the first weights' terms. It is None
  // if there was no room to set the current ones aside.
  void old_weights_restored(std::optional<std::int64_t> back_to);
  void trial_weights_settled();  // After either of the other two tasks.

  // The host has answered take_rollback() with weights that had made `back_to` updates.
  void rollback_done(std::int64_t back_to);
  // Whether the run is making up undone updates, or will soon try old weights again.
  bool is_rescuing() const;

  // During a trial, the host gives each loss at once.
  bool is_on_trial() const { return guard_.trial || guard_.holds_old_weights; }
  std::optional<std::int64_t> trial_onset() const;
  std::optional<std::int64_t> onset_to_try_later() const { return guard_.queue.earliest_onset(); }
  // The step at which an anneal, a later stop or `auto` will end the run, if one will. In a run
  // that rolls back, has_news() is true from when that step changes until this is called.
  std::optional<std::int64_t> take_planned_end() { return taken_end_ = planned_end(); }
  // Opens a trial of a rise that no detector will have time to confirm, if one is suspected.
  void try_suspicion(std::size_t unshared = 0);
  // Opens a retrial that would come after the run's end, if one is pending.
  void open_last_retrial();

  // How many updates in a row have not landed.
  std::int64_t failed_in_a_row() const { return guard_.failed_in_a_row; }

  // The update at which trouble began that a rule would stop or roll back for, if one suspects any.
  // It looks ahead at the deferred losses, but for the latest `unshared`, and changes nothing.
  std::optional<std::int64_t> trouble_since(bool weights_are_non_finite = false,
                                            std::size_t unshared = 0) const;

  // The same, but None if the current weights are ahead in a trial.
  std::optional<std::int64_t> likely_harm_since() const;

  // No more losses will come: decides on any trial or suspicion by what is known.
  void settle();

  // Performs the guarding rule's action now, for harm that the host has found in the weights.
  void act_on_trouble(std::int64_t onset, bool weights_are_non_finite);

  // For the rules on `metric` that were given no mode. Only before the first update.
  void assume_mode(std::string_view metric, Mode mode);

  void refuse_negative_rates() { run_.refuse_negative_rates(); }
  double rate_for(const Schedule& own) const { return run_.rate_for(own); }

  const Schedule& schedule() const { return run_.schedule(); }
  const std::vector<Rule>& rules() const { return rules_; }
  const std::optional<PeakSearch>& search() const { return search_; }
  bool rolls_back() const { return rolls_back_; }
  bool watches(std::string_view metric) const;
  const RateState& current() const { return run_; }
  std::vector<Event> events() const { return run_.events.all(); }  // Oldest first.
  std::string text() const;

  // What the user has yet to be told: events, and warnings of a run that is going wrong.
  bool has_news() const {
    return run_.events.has_unread() || has_notices() || has_new_drops_ || has_new_planned_end();
  }
  bool take_new_drops() { return std::exchange(has_new_drops_, false); }
  bool has_notices() const { return !run_.notices.empty(); }
  std::vector<Event> take_events() { return run_.events.take_unread(); }
  std::vector<std::string> take_notices() { return std::exchange(run_.notices, {}); }
  std::int64_t missing_losses() const { return diagnostics_.missing_losses(); }

  // Always with the same fields, and without what is deferred.
  ControllerState state() const;

  // All or nothing. If `state` was saved under another schedule or other rules, this controller's
  // win, and `warn` is told of both first; it may throw to call the load off. Says whether the rate
  // is now higher than it was saved.
  bool load(const ControllerState& state, const std::function<void(const std::string&)>& warn = {});

  HostRecord host;  // Not stored.

 private:
  struct Progress {
    std::int64_t cooldown_left = 0;
    std::int64_t first_update = 0;    // Late losses from before this update are stale.
    std::int64_t last_update = 0;     // Of the latest value, for a rule on another metric.
    std::int64_t widest_spacing = 0;  // In updates, between two such values. Not stored.
  };
  // One that a rule has made while the weights were suspected, or old ones were yet to be tried.
  struct DoubtfulCut {
    std::int64_t update = 0;
    double factor = 1;
  };
  struct StoredRule;
  void store_counts(Archive& archive);

  Update move_on(std::int64_t by);
  void stop_if_search_has_ended();
  Update count_skip();
  void undo(DeferredUpdate& update);
  void take_loss(const Update& source);
  void count_drops(const Update& source);
  void count_outcome(const Update& source);
  void feed_rules(const Update& source, double loss);
  void feed_epoch_mean(const Update& epoch, double mean_loss);
  bool takes_epoch_means(const Rule& rule) const;
  void feed_search(const Update& source, double loss);
  // A rule that changes the rate is not fed during a pin, an anneal or the search of `auto`.
  bool is_asleep(const Rule& rule) const;
  void feed(std::size_t rule, const Observation& seen);
  void act(std::size_t rule, const Observation& seen, const Finding& finding);
  void carry_out(const Alarm& alarm);  // Performs its rule's action.
  std::int64_t onset_for(std::size_t rule, std::int64_t first_bad_value) const;
  bool perform(const Action& action, const Cause& cause);
  void forget_abandoned();
  PeakSearch::Fallback search_fallback() const;
  void wake_steering_rules(bool was_held);

  // controller_guard.cpp and controller_trouble.cpp.
  bool has_failed(const Update& source) const;
  void count_failure(const Update& source);
  void act_if_stuck();
  bool handles_alarm(const Alarm& alarm);  // If not, the rule's action is simply performed.
  bool checks_weights_for(const Rule& rule) const;
  void answer_rise(const Alarm& alarm);
  void accept_level(std::size_t rule);
  void open_trial(const Alarm& alarm);
  void open_trial_if_due();
  void open_queued_trial(std::optional<Alarm> alarm);
  void take_loss_on_trial(double loss);
  void keep_old_weights();
  void keep_current_weights();
  bool may_be_corrupt_data(const GuardState::OpenTrial& lost) const;
  void end_trial_on_current_weights();
  bool awaits_restoration() const;
  bool may_leave_untried_rise() const;
  RollbackTrial::Terms terms_of_trial(const Alarm& alarm, std::int64_t back_to) const;
  bool has_nothing_to_lose(std::int64_t onset, std::int64_t back_to) const;
  void abandon_trial(std::optional<std::int64_t> onset);
  void reset_guard(std::int64_t onset);
  std::optional<std::int64_t> suspicion_of(std::size_t rule, bool weights_are_non_finite,
                                           std::size_t unshared) const;
  std::optional<std::int64_t> planned_end() const;
  bool has_new_planned_end() const { return rolls_back_ && planned_end() != taken_end_; }
  std::optional<std::size_t> guarding_rule() const;  // One that rolls back, or else that stops.
  void perform_guards_action(std::size_t rule, const Cause& cause);

  // controller_rescue.cpp.
  bool is_making_up_updates() const;  // Those that the latest rollback undid.
  void feed_score(std::size_t rule, const Observation& seen);
  bool waits_for_guard(const Rule& rule) const;
  bool would_end_run(const Rule& rule) const;
  bool must_hold_decision_of(const Rule& rule) const;
  void hold_decision(const Alarm& decision);
  void carry_out_held_decisions();
  void note_cut_by(const Rule& rule);
  void lift_cuts_since(std::int64_t onset);
  bool suspects_weights() const;

  double finish_change();  // Tells the rules of a rise, now or in its turn, and returns the rate.
  void tell_of_rise(bool on_loss);

  std::string schedule_text() const;  // For a search, the call that builds it.
  Controller unstarted() const;
  void become(Controller other);

  RateState run_;
  std::vector<Rule> rules_;
  std::vector<Progress> progress_;  // One per rule.
  Diagnostics diagnostics_;
  GuardState guard_;
  // From while the weights are in doubt. Neither is stored, since a resumed run has no old weights
  // with which to settle the doubt. A rule whose decision is lost in that way can fire again.
  std::vector<Alarm> held_decisions_;
  std::vector<DoubtfulCut> doubtful_cuts_;
  HostAbilities abilities_;
  bool counts_epochs_ = false;
  bool has_new_drops_ = false;
  std::optional<std::int64_t> taken_end_;  // What take_planned_end() last gave.
  bool rolls_back_;                        // Whether any rule does.
  std::optional<PeakSearch> search_;
  std::optional<PeakSearch::Fallback> search_fallback_;  // As the host has set it.
  std::int64_t updates_ = 0, skipped_ = 0;
  bool in_nonfinite_run_ = false;
  std::optional<std::int64_t> stopped_for_trouble_since_;  // Not stored.
};

}  // namespace paceline
