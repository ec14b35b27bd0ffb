#pragma once

#include <functional>

#include "paceline/control/rule.hpp"
#include "paceline/control/state.hpp"
#include "paceline/schedule/schedule.hpp"

namespace paceline {

// A schedule, the rules that watch the run, and all the state of both. One thread at a time.
// A call that throws std::invalid_argument has changed nothing.
class Controller {
 public:
  explicit Controller(Schedule schedule, std::vector<Rule> rules = {});

  // The rate for update number step().
  double rate() const { return rate_; }
  std::int64_t step() const { return run_.step; }
  bool stopped() const { return run_.stopped; }

  // One update is done: feeds the rules on the loss, and returns the next update's rate.
  double advance(std::optional<double> loss = std::nullopt);

  // Feeds the rules on `metric`, and returns the rate.
  double observe(std::string_view metric, double value);

  // advance() in two halves, for losses that arrive late. Each advance_ahead() is to be matched,
  // in order, by a deliver() that names its step. Decisions take effect when they are made.
  double advance_ahead();
  double deliver(std::int64_t loss_step, std::optional<double> loss);

  double apply(const Action& action);
  double pin(std::optional<double> rate);

  // Moves to a step without feeding any rule.
  double seek(std::int64_t step);

  // Brings the run in line with `orders`. Obeying the same orders again changes nothing.
  double obey(const Orders& orders);

  const Schedule& schedule() const { return schedule_; }
  const std::vector<Rule>& rules() const { return rules_; }
  bool watches(std::string_view metric) const;
  const RunState& run() const { return run_; }
  std::uint64_t events_recorded() const { return events_recorded_; }  // By this object, ever.
  std::string text() const;

  ControllerState state() const;

  // All or nothing. If `state` was saved under another schedule or other rules, this controller's
  // win, and `warn` is told of both first; it may throw to call the load off.
  void load(const ControllerState& state, const std::function<void(const std::string&)>& warn = {});

 private:
  enum class Metrics { all, loss, others };

  struct Cause {
    std::string_view metric;
    std::optional<double> value;
  };

  bool move_to(std::int64_t step);  // Says whether the schedule rose.
  double scheduled_at(std::int64_t step) const { return schedule_(static_cast<double>(step)); }
  double cut_rate() const;
  void update_rate();
  void restart_trends(Metrics metrics);

  void feed_loss(std::int64_t loss_step, double loss);
  void feed(std::size_t rule, double value);

  // Each says whether it changed anything.
  bool perform(const Action& action, const Cause& cause);
  bool perform(const Cut& cut, const Cause& cause);
  bool perform(const Anneal& anneal, const Cause& cause);
  bool perform(const Stop& stop, const Cause& cause);
  void record(EventKind kind, const Cause& cause);  // Updates the rate, and notes the change.

  Schedule schedule_;
  std::vector<Rule> rules_;
  std::vector<RuleProgress> progress_;  // One per rule.
  RunState run_;
  double scheduled_, rate_;
  std::uint64_t events_recorded_ = 0;
};

}  // namespace paceline
