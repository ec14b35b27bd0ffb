#include "state/version_2.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace paceline::version_2 {
namespace {

using Fields = std::initializer_list<std::pair<const char*, Value>>;

const Value kZero{std::int64_t{0}}, kNone{};

// A stored record, whose fields are read by name.
class Record {
 public:
  Record(const Value& record, const std::string& place)
      : fields_(Archive::list_in(record, place)), archive_(record, place) {}

  const Value& operator[](std::string_view name) const { return archive_.at(name); }
  bool has(std::string_view name) const { return archive_.has(name); }

  template <class T>
  T get(std::string_view name) {
    T value{};
    archive_.field(name, value);
    return value;
  }

  // A copy, with these fields replaced or added. Loading ignores those that are no longer used.
  Value with(Fields changes) const {
    Value::List fields = fields_;
    for (const auto& [name, value] : changes) {
      const Value pair{Value::List{{std::string(name)}, value}};
      const auto has_name = [wanted = name](const Value& field) {
        return std::get<std::string>(std::get<Value::List>(field.data)[0].data) == wanted;
      };
      const auto found = std::find_if(fields.begin(), fields.end(), has_name);
      (found == fields.end() ? fields.emplace_back() : *found) = pair;
    }
    return {std::move(fields)};
  }

 private:
  const Value::List& fields_;
  Archive archive_;
};

Value record(Fields fields) { return Record({Value::List{}}, "state").with(fields); }

Value position(std::int64_t index, std::int64_t update) {
  return record({{"index", {index}}, {"update", {update}}});
}

// A LossLevel that is past its opening.
Value loss_level(bool exists) {
  return record({{"exists", {exists}},
                 {"count", {std::int64_t{32}}},
                 {"sign_changes", kZero},
                 {"last", kZero},
                 {"was_negative", {false}},
                 {"baseline", kZero},
                 {"mean", kZero},
                 {"highest", kZero},
                 {"previous_mean", kZero},
                 {"value_gap", kZero},
                 {"block_gap", kZero}});
}

// Version 2 did not keep a loss's opening, so it is judged from the untrained level `start`, the
// lowest level that is known, and the noise. It has no level if both are about 0.
Value loss_level(std::optional<double> start, double lowest, double noise) {
  if (!start) {
    return Record(loss_level(true), "state").with({{"count", kZero}});
  }
  const double about_zero = std::max(1e-4, lowest <= 0 ? 3 * noise : 0);
  return loss_level(*start > about_zero || std::min(*start, lowest) < -about_zero);
}

Value upgraded_spike(Record& old, std::optional<std::int64_t> updates) {
  const auto given = old.get<std::int64_t>("given");
  const auto onset = old.get<std::optional<std::int64_t>>("onset");
  double lowest = HUGE_VAL, noise = 0;
  for (const char* name : {"open", "medians"}) {
    for (const double value : old.get<std::vector<double>>(name)) lowest = std::min(lowest, value);
  }
  for (const double reach : old.get<std::vector<double>>("reaches")) noise = std::max(noise, reach);
  // Only the onset's index was kept. The values since are taken to be evenly spread over updates.
  const auto update_of = [&](std::int64_t index) {
    const double share = std::clamp(
        static_cast<double>(index) / std::max(static_cast<double>(given), 1.0), 0.0, 1.0);
    return static_cast<std::int64_t>(share * static_cast<double>(updates.value_or(given)) + 0.5);
  };
  return old.with(
      {{"onset", onset ? position(*onset, update_of(*onset)) : kNone},
       {"loss_level", loss_level(old.get<std::optional<double>>("start"), lowest, noise)},
       {"non_finite_since", kNone}});
}

Value upgraded_divergence(Record& old) {
  const auto onset = old.get<std::optional<std::int64_t>>("onset");
  double lowest = old.get<std::optional<double>>("first").value_or(0), noise = 0;
  // Only the onset's index was kept. It is dated by the last known position that is not after it.
  std::int64_t onset_update = 0;
  const auto date_by = [&](Record known) {
    if (!onset || known.get<std::int64_t>("index") > *onset) return;
    onset_update = std::max(onset_update, known.get<std::int64_t>("update"));
  };
  for (const Value& stored : Archive::list_in(old["blocks"], "state['blocks']")) {
    Record block(stored, "state: a block");
    lowest = std::min(lowest, block.get<double>("level"));
    if (noise == 0) noise = block.get<double>("spread");  // From before any trouble.
    date_by(block);
  }
  for (const char* name : {"open", "resumed", "first_non_finite"}) date_by({old[name], "state"});

  // Of the values before the open group, only the last was kept.
  auto latest = old.get<std::vector<double>>("group");
  const auto grouped = static_cast<std::int64_t>(latest.size());
  latest.resize(4, old.get<double>("last"));
  const Value history = record({{"latest", Archive::pack(latest)},
                                {"grouped", {grouped}},
                                {"open", old["open"]},
                                {"block_size", old["block_size"]},
                                {"groups", old["groups"]},
                                {"blocks", old["blocks"]},
                                {"start", old["start"]},
                                {"anchor", old["anchor"]},
                                {"first", old["first"]},
                                {"resumed", old["resumed"]},
                                {"peak_rate", old["peak_rate"]},
                                {"settling", old["settling"]}});
  const Value episode = record({{"worst", old["worst"]}, {"margin", old["episode_margin"]}});
  const bool is_non_finite = old.get<std::int64_t>("non_finite") > 0;
  return old.with(
      {{"onset", onset ? position(*onset, onset_update) : kNone},
       {"loss_level", loss_level(old.get<std::optional<double>>("start"), lowest, noise)},
       {"non_finite_since", is_non_finite ? old["first_non_finite"] : kNone},
       {"history", history},
       {"episode", old["worst"].is_none() ? kNone : episode}});
}

Value upgraded_non_finite(Record& old, std::optional<std::int64_t> updates) {
  const auto in_a_row = old.get<std::int64_t>("in_a_row");
  const bool is_dated = updates && in_a_row > 0;
  return old.with({{"since", is_dated ? Value{std::max(*updates - in_a_row, {})} : kNone}});
}

// `Rollback()` was written out as `Rollback(0.5)`. A program that still says `Rollback()` has not
// changed its plan, so the saved rule is given that text.
std::string upgraded_rule_text(const std::string& text, const std::vector<std::string>& own_rules) {
  const auto is_own = [&](const std::string& rule) {
    return std::find(own_rules.begin(), own_rules.end(), rule) != own_rules.end();
  };
  for (const auto& [old_form, new_form] :
       {std::pair<std::string, std::string>{"Rollback(0.5)", "Rollback()"},
        {"Rollback(0.5, ", "Rollback("}}) {
    const std::size_t at = text.find(old_form);
    if (at == text.npos || is_own(text)) continue;
    std::string by_default = std::string(text).replace(at, old_form.size(), new_form);
    if (is_own(by_default)) return by_default;
  }
  return text;
}

Value upgraded_search(Record old) {
  const bool is_settled = !old["settled_at"].is_none(), is_cooling = !old["cooling_from"].is_none();
  const std::string phase = is_cooling                   ? "cooldown"
                            : is_settled                 ? "hold"
                            : old.get<bool>("has_moved") ? "slow_climb"
                                                         : "fast_climb";
  // A fall that version 2 had seen is taken to be real.
  const Value fall = record({{"loss_level", loss_level(true)},
                             {"halfway", kNone},
                             {"blocks", kZero},
                             {"blocks_above", kZero}});
  return old.with({{"phase", {phase}},
                   {"range_test", old["climb"]},
                   {"fall", fall},
                   {"settled_at", is_settled ? old["settled_at"] : kZero},
                   {"cooling_from", is_cooling ? old["cooling_from"] : kZero}});
}

Value upgraded_effects(Record effects) {
  if (!effects.has("Rollback")) return effects.with({});
  const Record rollback(effects["Rollback"], "state['effects']['Rollback']");
  return effects.with({{"Rollback", rollback.with({{"last_onset", kNone}})}});
}

}  // namespace

Value upgraded_detector(std::string_view text, const Value& record,
                        std::optional<std::int64_t> updates) {
  Record old(record, "state");
  const std::string_view name = text.substr(0, text.find('('));
  if (name == "Spike") return upgraded_spike(old, updates);
  if (name == "Divergence") return upgraded_divergence(old);
  if (name == "NonFinite") return upgraded_non_finite(old, updates);
  return record;
}

Value upgraded_controller(const Value& state, const std::vector<std::string>& own_rules) {
  Record old(state, "state");
  const auto updates = old.get<std::int64_t>("updates");
  Value::List rules;
  for (const Value& stored : Archive::list_in(old["rules"], "state['rules']")) {
    Record rule(stored, "state: a rule");
    const auto text = rule.get<std::string>("rule");
    const std::string_view detector = std::string_view(text).substr(text.find('(') + 1);
    rules.push_back(
        rule.with({{"rule", {upgraded_rule_text(text, own_rules)}},
                   {"detector", upgraded_detector(detector, rule["detector"], updates)}}));
  }
  const Value& search = old["search"];
  return old.with(
      {{"rules", {std::move(rules)}},
       {"effects", upgraded_effects({old["effects"], "state['effects']"})},
       {"search", search.is_none() ? kNone : upgraded_search({search, "state['search']"})}});
}

}  // namespace paceline::version_2
