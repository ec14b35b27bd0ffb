// Saving and restoring a Controller.
#include <algorithm>
#include <array>

#include "arguments.hpp"
#include "paceline/control/controller.hpp"

namespace paceline {
namespace {

constexpr std::array<std::string_view, 6> kKinds{"plateau", "cut", "anneal",
                                                 "stop",    "pin", "nonfinite"};

void check(const ControllerState& state) {
  const RunState& run = state.run;
  checked_count("state: step", run.step, 0);
  checked_within("state: scale", run.scale, 0, 1);
  checked_at_least("state: floor", run.floor, 0);
  if (run.pin) checked_at_least("state: pin", *run.pin, 0);
  if (run.annealing) {
    checked_count("state: the anneal's start", run.annealing->start, 0);
    checked_finite("state: the anneal's from_rate", run.annealing->from_rate);
  }
  checked_count("state: the number of events", static_cast<std::int64_t>(run.events.size()), 0,
                kMaxEvents);
  for (const Event& event : run.events) {
    checked_count("state: an event's step", event.step, 0);
    checked_finite("state: an event's old_rate", event.old_rate);
    checked_finite("state: an event's new_rate", event.new_rate);
  }
  for (const RuleState& rule : state.rules) {
    checked_count("state: cooldown_left", rule.progress.cooldown_left, 0);
    checked_count("state: first_step", rule.progress.first_step, 0, run.step);
  }
}

std::string plan_text(const std::string& schedule, const std::vector<std::string>& rules) {
  std::string all_rules;
  for (const std::string& rule : rules) all_rules += ", " + rule;
  return excerpt(schedule, 1000) + excerpt(all_rules, 2000);
}

}  // namespace

std::string_view name_of(EventKind kind) { return kKinds.at(static_cast<std::size_t>(kind)); }

EventKind event_kind_named(std::string_view name) {
  const auto found = std::find(kKinds.begin(), kKinds.end(), name);
  if (found == kKinds.end()) refuse("state: an event's kind", "be a known one", quoted_text(name));
  return static_cast<EventKind>(found - kKinds.begin());
}

ControllerState Controller::state() const {
  ControllerState state{schedule_.text(), {}, run_};
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    state.rules.push_back({rules_[i].text(), rules_[i].detector().state(), progress_[i]});
  }
  return state;
}

void Controller::load(const ControllerState& state,
                      const std::function<void(const std::string&)>& warn) {
  check(state);
  Controller loaded(schedule_, rules_);
  loaded.run_ = state.run;
  loaded.events_recorded_ = events_recorded_;

  std::vector<std::string> saved_rules, own_rules;
  std::vector<const RuleState*> unclaimed;
  for (const RuleState& saved : state.rules) {
    saved_rules.push_back(saved.rule);
    unclaimed.push_back(&saved);
  }
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    own_rules.push_back(rules_[i].text());
    const auto twin = std::find_if(unclaimed.begin(), unclaimed.end(),
                                   [&](auto saved) { return saved->rule == own_rules.back(); });
    if (twin == unclaimed.end()) {
      loaded.rules_[i].detector().reset();
      continue;
    }
    loaded.rules_[i].detector().load((*twin)->detector);
    loaded.progress_[i] = (*twin)->progress;
    unclaimed.erase(twin);
  }

  const std::string schedule = schedule_.text();
  const bool changed = schedule != state.schedule || own_rules != saved_rules;
  if (changed) {
    loaded.run_.stopped = false;
    loaded.run_.annealing.reset();
  }
  loaded.scheduled_ = scheduled_at(state.run.step);
  loaded.update_rate();
  if (changed && warn) {
    warn("The saved plan differs from this one, which wins. The step (" +
         std::to_string(state.run.step) +
         "), the cuts and any pin carry over; a changed rule starts afresh; a stop or an anneal is "
         "cleared.\n  saved: " +
         plan_text(state.schedule, saved_rules) + "\n  now:   " + plan_text(schedule, own_rules));
  }
  *this = std::move(loaded);
}

}  // namespace paceline
