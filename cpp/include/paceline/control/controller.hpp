#pragma once

#include <functional>

#include "paceline/control/diagnostics.hpp"
#include "paceline/control/rate_state.hpp"
#include "paceline/control/rule.hpp"
#include "paceline/search/peak_search.hpp"

namespace paceline {

inline constexpr std::size_t kMaxRules = 1000;

using ControllerState = Value;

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
  bool stopped() const { return run_.stopped(); }

  // One update is done, and the step moves `by`. Feeds the rules on the loss; returns the next
  // rate.
  double advance(std::optional<double> loss = std::nullopt, std::int64_t by = 1);

  // A gradient scaler skipped an update. Nothing moves, and few rules see its loss.
  double skip(std::optional<double> loss);

  // Feeds the rules on `metric`, and returns the rate.
  double observe(std::string_view metric, double value);

  // advance() and skip() in two halves, for losses that arrive late. Each first half adds to
  // pending(), and deliver() takes the oldest. Decisions take effect when they are made.
  struct Pending {
    std::int64_t update, step;
    double rate;
    bool is_skipped;
    bool then_rose = false;
  };
  double advance_ahead(std::int64_t by = 1);
  void skip_ahead();
  double deliver(std::optional<double> loss);
  const std::deque<Pending>& pending() const { return pending_; }
  std::int64_t deferred() const { return deferred_; }  // How many have ever been pending here.
  void expect(const std::vector<Pending>& pending);    // After a load, which drops them.

  double apply(const Action& action);
  double pin(std::optional<double> rate);
  double seek(std::int64_t step);  // Moves to a step without feeding any rule.
  double apply_overrides(
      const Overrides& overrides);  // Obeying the same orders again changes nothing.
  double cool_down(double share);   // So much of a deadline's cooldown is left.
  void reset();                     // To step 0, with nothing seen or decided.

  // The update from before which a Rollback wants the weights, once for each request.
  std::optional<std::int64_t> take_rollback() {
    return std::exchange(run_.effect<Rollback>().request, {});
  }

  // What `auto` can do if its search finds no fall: whether the host can restore the starting
  // weights, and the optimizer's own rate. It is not stored, and outlasts load() and reset().
  void set_search_fallback(bool can_restore, std::optional<double> own_rate);

  void refuse_negative_rates() { run_.refuse_negative_rates(); }
  double rate_for(const Schedule& own) const { return run_.rate_for(own); }

  const Schedule& schedule() const { return run_.schedule(); }
  const std::vector<Rule>& rules() const { return rules_; }
  const std::optional<PeakSearch>& search() const { return search_; }
  bool watches(std::string_view metric) const;
  const RateState& current() const { return run_; }
  std::vector<Event> events() const { return run_.events.all(); }  // Oldest first.
  std::string text() const;

  // What the user has yet to be told: events, and warnings of a run that is going wrong.
  bool has_news() const { return run_.events.has_unread() || has_notices(); }
  bool has_notices() const { return !run_.notices.empty(); }
  std::vector<Event> take_events() { return run_.events.take_unread(); }
  std::vector<std::string> take_notices() { return std::exchange(run_.notices, {}); }
  std::int64_t missing_losses() const { return diagnostics_.missing_losses(); }

  // Always with the same fields, and without what is pending.
  ControllerState state() const;

  // All or nothing. If `state` was saved under another schedule or other rules, this controller's
  // win, and `warn` is told of both first; it may throw to call the load off. Says whether the rate
  // is now higher than it was saved.
  bool load(const ControllerState& state, const std::function<void(const std::string&)>& warn = {});

  // Kept for the host. A controller is `driven` while the last to move it was a trainer, and
  // `origin` is its state from before that trainer began.
  bool is_driven = false;
  std::shared_ptr<const ControllerState> origin;

 private:
  struct Progress {
    std::int64_t cooldown_left = 0;
    std::int64_t first_update = 0;  // Late losses from before this update are stale.
    std::int64_t last_update = 0;   // Of the latest value, for a rule on another metric.
  };
  struct StoredRule;
  void store_counts(Archive& archive);

  Pending move_on(std::int64_t by);
  void take_loss(const Pending& source, std::optional<double> loss);
  void feed_search(const Pending& source, double loss);
  void feed(std::size_t rule, const Observation& seen);
  void act(std::size_t rule, const Observation& seen, const Finding& finding);
  bool perform(const Action& action, const Cause& cause);
  void forget_abandoned();
  PeakSearch::Fallback search_fallback() const;
  void wake_steering_rules(bool was_held);

  double finish_change();  // Tells the rules of a rise, now or in its turn, and returns the rate.
  void tell_of_rise(bool on_loss);

  std::string schedule_text() const;  // For a search, the call that builds it.
  Controller unstarted() const;
  void become(Controller other);

  RateState run_;
  std::vector<Rule> rules_;
  std::vector<Progress> progress_;  // One per rule.
  Diagnostics diagnostics_;
  std::optional<PeakSearch> search_;
  std::optional<PeakSearch::Fallback> search_fallback_;  // As the host has set it.
  std::deque<Pending> pending_;
  std::int64_t updates_ = 0, skipped_ = 0, deferred_ = 0;
  bool in_nonfinite_run_ = false;
};

}  // namespace paceline
