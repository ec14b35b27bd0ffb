#include "control/version_1.hpp"

#include <initializer_list>

#include "paceline/control/run.hpp"
#include "plateau/version_1.hpp"

namespace paceline {
namespace {

Value record(std::initializer_list<std::pair<const char*, Value>> fields) {
  Archive archive;
  for (auto [name, value] : fields) archive.field(name, value);
  return archive.take();
}

const Value kZero{std::int64_t{0}}, kFalse{false}, kNone{};

Value upgraded_rule(const Value& rule) {
  Archive old(rule, "state: a rule");
  std::string text;
  old.field("rule", text);
  const std::string_view detector = std::string_view(text).substr(text.find('(') + 1);
  return record({{"rule", old.at("rule")},
                 {"cooldown_left", old.at("cooldown_left")},
                 {"first_update", old.at("first_step")},
                 {"last_update", kZero},
                 {"detector", upgraded_detector(detector, rule)}});
}

Value upgraded_event(const Value& event) {
  const Archive old(event, "state: an event");
  return Archive::pack_row(old.at("step"), old.at("kind"), old.at("metric"), old.at("value"),
                           old.at("old_rate"), old.at("new_rate"));
}

Value upgraded_anneal(const Value& anneal) {
  if (anneal.is_none()) return Archive::pack(Anneal::Effect{});
  const Archive old(anneal, "state['anneal']");
  return record({{"steps", old.at("steps")},
                 {"shape", old.at("shape")},
                 {"to", kZero},
                 {"start", old.at("start")},
                 {"from_rate", old.at("from_rate")},
                 {"needs_order", kFalse}});
}

Value upgraded_each(const Value& items, const char* place, Value (*upgraded)(const Value&)) {
  Value::List list;
  for (const Value& item : Archive::list_in(items, place)) list.push_back(upgraded(item));
  return {std::move(list)};
}

}  // namespace

Value upgraded_controller(const Value& state) {
  Archive old(state, "state");
  bool pin_was_ordered = false;
  old.field("pin_was_ordered", pin_was_ordered);
  const Value orders = record({{"rate", pin_was_ordered ? old.at("pin") : kNone},
                               {"anneal", old.at("ordered_anneal")},
                               {"stop", kFalse},
                               {"scale", kNone},
                               {"rewarm", kNone}});
  const Value effects =
      record({{Cut::kName, record({{"scale", old.at("scale")}, {"floor", old.at("floor")}})},
              {Anneal::kName, upgraded_anneal(old.at("anneal"))},
              {Stop::kName, record({{"stopped", old.at("stopped")}})}});
  return record({{"schedule", old.at("schedule")},
                 {"updates", old.at("step")},
                 {"skipped", kZero},
                 {"in_nonfinite_run", old.at("in_nonfinite_run")},
                 {"step", old.at("step")},
                 {"rate", kZero},
                 {"pin", old.at("pin")},
                 {"pinned_at", old.at("step")},
                 {"orders", orders},
                 {"effects", effects},
                 {"events", upgraded_each(old.at("events"), "state['events']", &upgraded_event)},
                 {"rules", upgraded_each(old.at("rules"), "state['rules']", &upgraded_rule)},
                 {"search", kNone}});
}

}  // namespace paceline
