#include "state/version_1.hpp"

#include <initializer_list>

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
  const Value unused = record({{"steps", kZero},
                               {"shape", {std::string("linear")}},
                               {"start", kNone},
                               {"from_rate", kZero}});
  const Archive old(anneal.is_none() ? unused : anneal, "state['anneal']");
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

Value upgraded_detector(std::string_view text, const Value& record) {
  Archive old(record, "state"), upgraded;
  const std::string_view name = text.substr(0, text.find('('));
  const bool has_ring = name == "Trend" || name == "LastK";
  std::vector<double> values;
  std::int64_t count = 0, skipped = 0;
  old.finite("values", values, has_ring ? kMaxCount : 1);
  old.count("count", count);
  old.count("skipped", skipped);
  std::optional<double> only = values.empty() ? std::nullopt : std::optional(values[0]);
  if (has_ring) {
    upgraded.field("values", values);
  } else {
    upgraded.field(name == "Patience" ? "best" : "previous", only);
  }
  upgraded.field(name == "Trend" ? "head" : "in_a_row", count);
  upgraded.field("skipped", skipped);
  return upgraded.take();
}

Value upgraded_controller(const Value& state) {
  Archive old(state, "state");
  bool pin_was_ordered = false;
  old.field("pin_was_ordered", pin_was_ordered);
  const Value overrides = record({{"rate", pin_was_ordered ? old.at("pin") : kNone},
                                  {"anneal", old.at("ordered_anneal")},
                                  {"stop", kFalse},
                                  {"scale", kNone},
                                  {"rewarm", kNone}});
  const Value effects =
      record({{"Cut", record({{"scale", old.at("scale")}, {"floor", old.at("floor")}})},
              {"Anneal", upgraded_anneal(old.at("anneal"))},
              {"Stop", record({{"stopped", old.at("stopped")}})}});
  return record({{"schedule", old.at("schedule")},
                 {"updates", old.at("step")},
                 {"skipped", kZero},
                 {"in_nonfinite_run", old.at("in_nonfinite_run")},
                 {"step", old.at("step")},
                 {"rate", kZero},
                 {"pin", old.at("pin")},
                 {"pinned_at", old.at("step")},
                 {"orders", overrides},
                 {"effects", effects},
                 {"events", upgraded_each(old.at("events"), "state['events']", &upgraded_event)},
                 {"rules", upgraded_each(old.at("rules"), "state['rules']", &upgraded_rule)},
                 {"search", kNone}});
}

}  // namespace paceline
