#include "paceline/control/events.hpp"

#include <algorithm>
#include <utility>

#include "arguments.hpp"

namespace paceline {

void EventLog::add(Event event) {
  const bool is_remark = event.kind == "plateau" || event.kind == "nonfinite";
  (is_remark ? remarks_ : decisions_).push_back({added_++, std::move(event)});
  if (decisions_.size() + remarks_.size() > kMaxEvents) {
    // The latest few remarks stay even among ten thousand decisions.
    (remarks_.size() > 100 ? remarks_ : decisions_).pop_front();
  }
}

std::vector<Event> EventLog::since(std::uint64_t number) const {
  const auto first_in = [&](const std::deque<Entry>& entries) {
    return std::partition_point(entries.begin(), entries.end(),
                                [&](const Entry& entry) { return entry.number < number; });
  };
  std::vector<Event> events;
  auto decision = first_in(decisions_), remark = first_in(remarks_);
  while (decision != decisions_.end() || remark != remarks_.end()) {
    const bool is_decision = remark == remarks_.end() ||
                             (decision != decisions_.end() && decision->number < remark->number);
    events.push_back((is_decision ? decision++ : remark++)->event);
  }
  return events;
}

std::vector<Event> EventLog::take_unread() { return since(std::exchange(read_, added_)); }

Value EventLog::rows() const {
  Value::List rows;
  for (const Event& e : all()) {
    rows.push_back(Archive::pack_row(e.step, e.kind, e.metric, e.value, e.old_rate, e.new_rate));
  }
  return {std::move(rows)};
}

void EventLog::load_rows(const Value& rows) {
  const Value::List& list = Archive::list_in(rows, "state['events']");
  checked_count("state: the number of events", static_cast<std::int64_t>(list.size()), 0,
                kMaxEvents);
  *this = {};
  for (const Value& row : list) {
    Event e{};
    Archive::unpack_row(row, "state: an event", e.step, e.kind, e.metric, e.value, e.old_rate,
                        e.new_rate);
    checked_count("state: an event's step", e.step, 0);
    checked_finite("state: an event's old_rate", e.old_rate);
    checked_finite("state: an event's new_rate", e.new_rate);
    const std::string& kind = e.kind;
    if (kind.empty() || kind.find_first_not_of("abcdefghijklmnopqrstuvwxyz") != kind.npos) {
      refuse("state: an event's kind", "be a word", quoted_text(kind));
    }
    add(std::move(e));
  }
  read_ = added_;
}

}  // namespace paceline
