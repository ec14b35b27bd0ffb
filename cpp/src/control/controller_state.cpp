// Saving and restoring a Controller.
#include <algorithm>

#include "arguments.hpp"
#include "paceline/control/controller.hpp"
#include "state/version_1.hpp"
#include "state/version_2.hpp"

namespace paceline {
namespace {

std::string plan_text(const std::string& schedule, const std::vector<std::string>& rules) {
  std::string all_rules;
  for (const std::string& rule : rules) all_rules += ", " + rule;
  return excerpt(schedule, 1000) + excerpt(all_rules, 2000);
}

// A rule with no mode of its own goes on in the direction that its saved history has.
void keep_saved_mode(Rule& rule, const std::vector<std::string>& saved_texts) {
  const auto is_saved = [&] {
    return std::any_of(saved_texts.begin(), saved_texts.end(),
                       [&](const std::string& text) { return rule.watches_as(text); });
  };
  const std::optional<Mode> own = rule.detector().direction();
  if (!own || rule.watches_loss() || is_saved()) return;
  rule.assume_mode(own == Mode::min ? Mode::max : Mode::min);
  if (!is_saved()) rule.assume_mode(*own);
}

}  // namespace

struct Controller::StoredRule {
  std::string text;
  Progress progress;
  Value detector;

  void store(Archive& archive) {
    archive.field("rule", text);
    archive.count("cooldown_left", progress.cooldown_left);
    archive.count("first_update", progress.first_update);
    archive.count("last_update", progress.last_update);
    archive.field("detector", detector);
  }
};

void Controller::store_counts(Archive& archive) {
  archive.count("updates", updates_);
  archive.count("skipped", skipped_);
  archive.field("in_nonfinite_run", in_nonfinite_run_);
}

ControllerState Controller::state() const {
  auto& self = const_cast<Controller&>(*this);  // Saving changes nothing.
  std::int64_t version = kFormatVersion;
  std::string own_schedule = schedule_text();
  std::vector<StoredRule> rules;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    rules.push_back({rules_[i].text(), progress_[i], Archive::pack(rules_[i].detector())});
  }
  Archive archive;
  archive.field("version", version);
  archive.field("schedule", own_schedule);
  self.store_counts(archive);
  Value guard = Archive::pack(guard_);
  self.run_.store(archive, guard);
  archive.field("rules", rules);
  Value search = Archive::pack(search_);
  archive.field("search", search);
  return archive.take();
}

bool Controller::load(const ControllerState& given,
                      const std::function<void(const std::string&)>& warn) {
  std::vector<std::string> own_texts;
  for (const Rule& rule : rules_) own_texts.push_back(Rule::plain_text(rule.text()));
  const std::int64_t version = version_of(given);
  Value older;
  if (version == 1) older = upgraded_controller(given);
  if (version <= 2) older = version_2::upgraded_controller(version == 1 ? older : given, own_texts);
  Archive archive(version > 2 ? given : older, "state");
  Controller loaded = unstarted();
  std::string saved_schedule;
  std::vector<StoredRule> saved_rules;
  std::optional<Value> search;
  archive.field("schedule", saved_schedule);
  loaded.store_counts(archive);
  Value guard;
  loaded.run_.store(archive, guard);
  if (!guard.is_none()) Archive::unpack(guard, "state['effects']['guard']", loaded.guard_);
  checked_count("state: the number of rules",
                static_cast<std::int64_t>(Archive::list_in(archive.at("rules"), "state").size()), 0,
                kMaxRules);
  archive.field("rules", saved_rules);
  archive.field("search", search);
  if (search && search_) {
    Archive::unpack(*search, "state['search']", *loaded.search_);
    loaded.run_.replan(loaded.search_->schedule());
  } else if (search) {
    PeakSearch unused(std::nullopt, std::nullopt);  // Loaded only so that damage is refused.
    Archive::unpack(*search, "state['search']", unused);
  }

  std::vector<std::string> saved_texts;
  for (const StoredRule& saved : saved_rules) saved_texts.push_back(Rule::plain_text(saved.text));
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    keep_saved_mode(loaded.rules_[i], saved_texts);
    own_texts[i] = Rule::plain_text(loaded.rules_[i].text());
  }
  // The same rule has the first claim on a history, and then one that only acts differently.
  std::vector<bool> is_loaded(rules_.size()), is_claimed(saved_rules.size());
  for (const bool exactly : {true, false}) {
    for (std::size_t i = 0; i < rules_.size(); ++i) {
      for (std::size_t k = 0; k < saved_rules.size() && !is_loaded[i]; ++k) {
        if (is_claimed[k]) continue;
        if (exactly ? saved_texts[k] != own_texts[i] : !loaded.rules_[i].watches_as(saved_texts[k]))
          continue;
        is_loaded[i] = is_claimed[k] = true;
        Archive::unpack(saved_rules[k].detector, "state: a detector", loaded.rules_[i].detector());
        Progress& progress = loaded.progress_[i] = saved_rules[k].progress;
        progress.cooldown_left = std::min(progress.cooldown_left, rules_[i].cooldown());
        archive.require(std::max(progress.first_update, progress.last_update) <= loaded.updates_,
                        "rules", "have seen no more than its updates");
      }
    }
  }

  loaded.abandon_trial(std::exchange(loaded.guard_.interrupted_trial, {}));

  const std::string own_schedule = schedule_text();
  const PlanChange change{own_schedule != saved_schedule};
  const bool changed = change.schedule || own_texts != saved_texts;
  loaded.run_.resume(changed ? std::optional(change) : std::nullopt);
  // Version 1 did not store the rate, so any other schedule is taken for a higher one.
  const bool rose = loaded.run_.take_rise() && (version > 1 || change.schedule);
  if (rose) {
    for (const bool on_loss : {false, true}) loaded.tell_of_rise(on_loss);
  }
  if (changed && warn) {
    warn("The saved plan differs from this one, which wins. The step (" +
         std::to_string(loaded.step()) +
         "), the cuts and any pin carry over, and a changed detector starts afresh. A stop is "
         "cleared, and under another schedule so is an anneal.\n  saved: " +
         plan_text(saved_schedule, saved_texts) +
         "\n  now:   " + plan_text(own_schedule, own_texts));
  }
  become(std::move(loaded));
  return rose;
}

}  // namespace paceline
