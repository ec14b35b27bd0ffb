#include "paceline/control/controller.hpp"

#include <algorithm>
#include <cmath>

#include "arguments.hpp"
#include "schedule/node.hpp"
#include "schedule/segment.hpp"

namespace paceline {
namespace {

// A curve that is all but flat can wobble in its last bits. That is not a rise.
bool is_rise(double before, double after) { return after - before > 2e-15 * std::fabs(before); }

// Four cuts of 0.1 take 0.1 to 1.0000000000000003e-05, which is meant to be at a floor of 1e-5.
bool is_at_floor(double rate, double floor) { return rate <= floor * (1 + 1e-12); }

}  // namespace

Controller::Controller(Schedule schedule, std::vector<Rule> rules)
    : schedule_(std::move(schedule)),
      rules_(std::move(rules)),
      progress_(rules_.size()),
      scheduled_(scheduled_at(0)),
      rate_(scheduled_) {
  checked_count("Controller: the number of rules", static_cast<std::int64_t>(rules_.size()), 0,
                kMaxRules);
}

double Controller::advance(std::optional<double> loss) {
  const bool rose = move_to(run_.step + 1);
  if (loss) feed_loss(run_.step - 1, *loss);
  if (rose) restart_trends(Metrics::all);
  return rate_;
}

double Controller::advance_ahead() {
  if (move_to(run_.step + 1)) restart_trends(Metrics::others);
  return rate_;
}

double Controller::deliver(std::int64_t loss_step, std::optional<double> loss) {
  checked_count("deliver: the loss's step", loss_step, 0, run_.step - 1);
  const bool rose = is_rise(scheduled_at(loss_step), scheduled_at(loss_step + 1));
  if (loss) feed_loss(loss_step, *loss);
  if (rose) restart_trends(Metrics::loss);
  return rate_;
}

double Controller::observe(std::string_view metric, double value) {
  if (metric == kLoss) {
    feed_loss(run_.step, value);
    return rate_;
  }
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].metric() == metric) feed(i, value);
  }
  return rate_;
}

double Controller::apply(const Action& action) {
  perform(action, {});
  return rate_;
}

double Controller::pin(std::optional<double> rate) {
  if (rate) rate = checked_at_least("pin: rate", *rate, 0);
  run_.pin_was_ordered = false;
  if (rate == run_.pin) return rate_;
  run_.pin = rate;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (!rate && rules_[i].changes_rate()) progress_[i].first_step = run_.step;
  }
  record(EventKind::pin, {{}, rate});
  return rate_;
}

double Controller::seek(std::int64_t step) {
  if (move_to(checked_count("seek: step", step, 0))) restart_trends(Metrics::all);
  for (RuleProgress& progress : progress_)
    progress.first_step = std::min(progress.first_step, step);
  return rate_;
}

double Controller::obey(const Orders& orders) {
  const auto anneal = orders.anneal ? std::optional(Anneal(*orders.anneal)) : std::nullopt;
  // A pin that the program set itself is not the orders' to lift.
  if (orders.rate || run_.pin_was_ordered) {
    pin(orders.rate);
    run_.pin_was_ordered = orders.rate.has_value();
  }
  if (anneal && orders.anneal != run_.ordered_anneal) perform(*anneal, {});
  run_.ordered_anneal = orders.anneal;
  if (orders.stop) perform(Stop{}, {});
  return rate_;
}

bool Controller::watches(std::string_view metric) const {
  return std::any_of(rules_.begin(), rules_.end(),
                     [&](const Rule& rule) { return rule.metric() == metric; });
}

std::string Controller::text() const {
  std::string text = "Controller(" + schedule_.text();
  for (const Rule& rule : rules_) text += ", " + rule.text();
  return text + ")";
}

bool Controller::move_to(std::int64_t step) {
  if (step > std::int64_t{1} << 53) refuse("step", "be at most 2^53", std::to_string(step));
  const double scheduled = scheduled_at(step);
  const bool rose = is_rise(scheduled_, scheduled);
  scheduled_ = scheduled;
  run_.step = step;
  update_rate();
  if (run_.annealing && step - run_.annealing->start >= run_.annealing->anneal.steps()) {
    perform(Stop{}, {});
  }
  return rose;
}

double Controller::cut_rate() const {
  return std::max(scheduled_ * run_.scale, std::min(run_.floor, scheduled_));
}

void Controller::update_rate() {
  if (!run_.annealing) {
    rate_ = run_.pin ? *run_.pin : cut_rate();
    return;
  }
  const auto& [anneal, start, from_rate] = *run_.annealing;
  const auto done = static_cast<double>(std::max<std::int64_t>(run_.step - start, 0));
  const auto steps = static_cast<double>(anneal.steps());
  rate_ = done < steps ? Segment({0, from_rate}, {steps, 0}, anneal.shape()).at(done) : 0;
}

void Controller::restart_trends(Metrics metrics) {
  for (Rule& rule : rules_) {
    const bool chosen =
        metrics == Metrics::all || rule.watches_loss() == (metrics == Metrics::loss);
    if (chosen && rule.detector().restarts_on_rise()) rule.detector().restart();
  }
}

void Controller::feed_loss(std::int64_t loss_step, double loss) {
  const bool nonfinite = !std::isfinite(loss);
  if (nonfinite && !run_.in_nonfinite_run) record(EventKind::nonfinite, {kLoss, loss});
  run_.in_nonfinite_run = nonfinite;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].watches_loss() && loss_step >= progress_[i].first_step) feed(i, loss);
  }
}

void Controller::feed(std::size_t index, double value) {
  Rule& rule = rules_[index];
  RuleProgress& progress = progress_[index];
  if ((run_.pin || run_.annealing) && rule.changes_rate()) return;
  if (progress.cooldown_left > 0) {
    --progress.cooldown_left;
    return rule.detector().overlook(value);
  }
  if (!rule.detector().feed(value, rate_)) return;
  rule.detector().restart();
  progress.cooldown_left = rule.cooldown();
  const Cause cause{rule.metric(), value};
  if (!rule.action() || !perform(*rule.action(), cause)) {
    record(EventKind::plateau, cause);
  } else if (rule.changes_rate()) {
    progress.first_step = run_.step;
  }
}

bool Controller::perform(const Action& action, const Cause& cause) {
  return std::visit([&](const auto& chosen) { return this->perform(chosen, cause); }, action);
}

bool Controller::perform(const Cut& cut, const Cause& cause) {
  // Without a floor, a cut at a rate of 0, where a warm-up starts, still scales what follows.
  if ((cut.floor() > 0 || cut.stop_at_floor()) && is_at_floor(cut_rate(), cut.floor())) {
    // A warm-up that has yet to pass the floor has not come down to it.
    const bool warming = scheduled_ <= cut.floor() &&
                         is_rise(scheduled_, schedule_.node().at(static_cast<double>(step() + 1)));
    return cut.stop_at_floor() && !warming && perform(Stop{}, cause);
  }
  run_.scale *= cut.factor();
  run_.floor = cut.floor();
  record(EventKind::cut, cause);
  return true;
}

bool Controller::perform(const Anneal& anneal, const Cause& cause) {
  if (run_.annealing) return false;
  run_.annealing = Annealing{anneal, run_.step, rate_};
  record(EventKind::anneal, cause);
  return true;
}

bool Controller::perform(const Stop&, const Cause& cause) {
  if (run_.stopped) return false;
  run_.stopped = true;
  record(EventKind::stop, cause);
  return true;
}

void Controller::record(EventKind kind, const Cause& cause) {
  const double old_rate = rate_;
  update_rate();
  if (run_.events.size() == kMaxEvents) run_.events.pop_front();
  run_.events.push_back({run_.step, kind, std::string(cause.metric), cause.value, old_rate, rate_});
  ++events_recorded_;
}

}  // namespace paceline
