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
      diagnostics_(rules_) {
  checked_count("Controller: the number of rules", static_cast<std::int64_t>(rules_.size()), 0,
                kMaxRules);
}

Controller::Controller(PeakSearch search, std::vector<Rule> rules)
    : Controller(search.schedule(), std::move(rules)) {
  search_ = std::move(search);
  diagnostics_.await_loss();
}

double Controller::advance(std::optional<double> loss, std::int64_t by) {
  take_loss(move_on(by), loss);
  return finish_change();
}

double Controller::advance_ahead(std::int64_t by) {
  pending_.push_back(move_on(by));
  ++deferred_;
  return finish_change();
}

double Controller::skip(std::optional<double> loss) {
  ++skipped_;
  diagnostics_.skipping(run_);
  take_loss({updates_, step(), rate(), true}, loss);
  return finish_change();
}

void Controller::skip_ahead() {
  ++skipped_;
  diagnostics_.skipping(run_);
  pending_.push_back({updates_, step(), rate(), true});
  ++deferred_;
}

double Controller::deliver(std::optional<double> loss) {
  if (pending_.empty()) refuse("deliver: a loss", "be pending", "none");
  const Pending source = pending_.front();
  pending_.pop_front();
  take_loss(source, loss);
  if (source.then_rose) tell_of_rise(true);
  return finish_change();
}

void Controller::expect(const std::vector<Pending>& pending) {
  pending_.assign(pending.begin(), pending.end());
  deferred_ += static_cast<std::int64_t>(pending.size());
}

double Controller::observe(std::string_view metric, double value) {
  if (metric == kLoss) {
    take_loss({updates_, step(), rate(), false}, value);
    return finish_change();
  }
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (rules_[i].metric() != metric) continue;
    const std::int64_t spacing = updates_ - std::exchange(progress_[i].last_update, updates_);
    feed(i, {updates_, step(), value, rate(), rate(), spacing});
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

Controller::Pending Controller::move_on(std::int64_t by) {
  if (by < 0 || by > kMaxCount) checked_count("by", by, 0);
  const Pending done{updates_, step(), rate(), false};
  run_.move_to(step() + by);
  diagnostics_.updated(run_, done.rate);
  ++updates_;
  if (search_ && search_->end() && step() >= *search_->end()) Stop().perform(run_, {});
  return done;
}

void Controller::take_loss(const Pending& source, std::optional<double> loss) {
  if (!loss) return diagnostics_.loss_is_missing(run_);
  diagnostics_.loss_came();
  if (search_) feed_search(source, *loss);
  const auto takes_it = [&](const Rule& rule) {
    return rule.watches_loss() && (!source.is_skipped || rule.detector().sees_skipped_updates());
  };
  if (source.is_skipped && std::none_of(rules_.begin(), rules_.end(), takes_it)) return;
  const bool nonfinite = !std::isfinite(*loss);
  if (nonfinite && !in_nonfinite_run_) run_.record("nonfinite", {kLoss, loss, {}});
  in_nonfinite_run_ = nonfinite;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    if (takes_it(rules_[i]) && source.update >= progress_[i].first_update) {
      feed(i, {source.update, source.step, *loss, source.rate, rate()});
    }
  }
}

void Controller::feed(std::size_t index, const Observation& seen) {
  Rule& rule = rules_[index];
  if (rule.changes_rate() && (run_.is_held() || (search_ && search_->is_searching()))) return;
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
  const Cause cause{rule.metric(), seen.value, finding.since};
  if (!rule.action() || !perform(*rule.action(), cause)) {
    run_.record("plateau", cause);
  } else if (rule.changes_rate()) {
    progress_[index].first_update = updates_;
  }
}

bool Controller::perform(const Action& action, const Cause& cause) {
  const bool changed =
      std::visit([&](const auto& each) { return each.perform(run_, cause); }, action);
  forget_abandoned();
  return changed;
}

void Controller::forget_abandoned() {
  const auto since = std::exchange(run_.abandoned_since, {});
  if (!since) return;
  pending_.clear();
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
    if (pending_.empty()) {
      tell_of_rise(true);
    } else {
      pending_.back().then_rose = true;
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
  other.deferred_ = deferred_;
  other.origin = origin;
  other.search_fallback_ = search_fallback_;
  *this = std::move(other);
}

}  // namespace paceline
