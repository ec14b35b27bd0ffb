// Where a run is and what has been done to it, and so its rate. Actions work on this.
#pragma once

#include <cmath>
#include <utility>

#include "paceline/control/actions/kinds.hpp"
#include "paceline/control/events.hpp"
#include "paceline/schedule/schedule.hpp"

namespace paceline {

// What a control file asks for.
struct Overrides {
  std::optional<double> rate;
  std::optional<std::int64_t> anneal;
  bool stop = false;
  std::optional<double> scale;
  std::optional<std::int64_t> rewarm;

  void store(Archive& archive);
};

// A curve that is all but flat can wobble in its last bits. That is not a rise.
inline bool is_rise(double before, double after) {
  return after - before > 2e-15 * std::fabs(before);
}

class RateState {
 public:
  explicit RateState(Schedule schedule);

  const Schedule& schedule() const { return schedule_; }
  std::int64_t step() const { return step_; }
  double scheduled() const { return scheduled_; }
  double rate() const { return rate_; }
  bool stopped() const { return effect<Stop>().stopped || overrides_.stop || is_out_of_time_; }
  std::optional<double> pinned() const { return pin_; }
  const Overrides& overrides() const { return overrides_; }  // Those last applied.

  // Whether a pin, an anneal or a deadline has taken the rate over.
  bool is_held() const { return pin_ || effect<Anneal>().start || cooling_from_; }

  // The rate before an ordered scale and a deadline, which are applied last.
  double steered_rate() const { return steered(scheduled_, step_); }
  bool is_about_to_rise() const;
  double highest_ahead() const;  // Of the schedule, by sampling it.
  double peak() const;           // Of the whole schedule, likewise.
  bool is_moving() const { return is_moving_; }

  // The rate of a parameter group that has its own schedule. All else acts on it in proportion.
  double rate_for(const Schedule& own) const;

  // These throw, and change nothing, for a bad argument or where the schedule has no value.
  void move_to(std::int64_t step);
  void replan(Schedule schedule, std::string_view event = {}, const Cause& cause = {});
  void pin(std::optional<double> rate);
  void apply_overrides(
      const Overrides& overrides);  // Applying the same ones again changes nothing.

  void refuse_negative_rates();  // From now on, since an optimizer is given them.
  bool refuses_negative_rates() const { return refuses_negative_; }

  // `share` of a deadline's cooldown is left; at 0, time is up. This is never stored.
  void cool_down(double share);

  template <class A>
  typename A::Effect& effect() {
    return std::get<typename A::Effect>(effects_);
  }
  template <class A>
  const typename A::Effect& effect() const {
    return std::get<typename A::Effect>(effects_);
  }

  // Works the rate out anew, and notes the change.
  void record(std::string_view kind, const Cause& cause);
  void notify(std::string warning);

  EventLog events;
  std::vector<std::string> notices;  // Warnings that the user has yet to be given.

  // Set by an action that undoes the updates from this one on, so that the rules forget them.
  std::optional<std::int64_t> abandoned_since;

  // Whether the rate in use has risen since this was last asked.
  bool take_rise() { return std::exchange(has_risen_, false); }

  // A load leaves rate() as it was saved, until resume() is told how the plan differs.
  // `guard` goes among the effects, since a state's own keys never change. It is None in a state
  // from before format version 4.
  void store(Archive& archive, Value& guard);
  void resume(std::optional<PlanChange> change);

 private:
  double steered(double scheduled, std::int64_t step) const;
  double checked_value(const Schedule& schedule, std::int64_t step) const;
  void set_pin(std::optional<double> rate);
  void update_rate();

  Schedule schedule_;
  std::int64_t step_ = 0;
  double scheduled_, rate_;
  Effects effects_;
  std::optional<double> pin_;
  std::int64_t pinned_at_ = 0;
  Overrides overrides_;
  std::optional<double> cooling_from_;
  double cooling_share_ = 1;
  bool is_out_of_time_ = false;
  bool has_risen_ = false, is_moving_ = false, refuses_negative_ = false;
};

}  // namespace paceline
