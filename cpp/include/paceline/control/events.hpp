// The record of what a controller has decided and noticed.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "paceline/state/archive.hpp"

namespace paceline {

inline constexpr std::size_t kMaxEvents = 10'000;

struct Event {
  std::int64_t step;            // The first update that uses new_rate.
  std::string kind;             // A lower-case word. Each action names its own.
  std::string metric;           // Empty unless a metric caused it.
  std::optional<double> value;  // That metric's value, or what was ordered or found.
  double old_rate, new_rate;
};

// The latest kMaxEvents. Those that changed nothing make way first, however many there are.
class EventLog {
 public:
  void add(Event event);

  std::vector<Event> all() const { return since(0); }  // Oldest first.

  bool has_unread() const { return read_ != added_; }
  std::vector<Event> take_unread();

  Value rows() const;
  void load_rows(const Value& rows);  // They count as read.

 private:
  struct Entry {
    std::uint64_t number;
    Event event;
  };

  std::vector<Event> since(std::uint64_t number) const;

  std::deque<Entry> decisions_, remarks_;
  std::uint64_t added_ = 0, read_ = 0;
};

}  // namespace paceline
