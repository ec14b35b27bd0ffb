// Everything that a Controller learns during a run, as plain data.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "paceline/control/actions.hpp"
#include "paceline/plateau/detector.hpp"

namespace paceline {

inline constexpr std::size_t kMaxEvents = 10'000;
inline constexpr std::size_t kMaxRules = 1000;

enum class EventKind { plateau, cut, anneal, stop, pin, nonfinite };

std::string_view name_of(EventKind kind);
EventKind event_kind_named(std::string_view name);

struct Event {
  std::int64_t step;  // The first update that uses new_rate.
  EventKind kind;
  std::string metric;           // Empty unless a metric caused it.
  std::optional<double> value;  // That metric's value, or the pinned rate.
  double old_rate, new_rate;
};

struct Annealing {
  Anneal anneal;
  std::int64_t start;
  double from_rate;
};

// Standing orders from outside the run, such as a control file.
struct Orders {
  std::optional<double> rate;
  std::optional<std::int64_t> anneal;
  bool stop = false;
};

struct RunState {
  std::int64_t step = 0;
  double scale = 1;
  double floor = 0;
  std::optional<double> pin;
  std::optional<Annealing> annealing;
  bool stopped = false;
  bool in_nonfinite_run = false;
  bool pin_was_ordered = false;
  std::optional<std::int64_t> ordered_anneal;  // The order last obeyed, while it stands.
  std::deque<Event> events;
};

struct RuleProgress {
  std::int64_t cooldown_left = 0;
  std::int64_t first_step = 0;  // Late losses from before this step are stale.
};

struct RuleState {
  std::string rule;  // Its text.
  DetectorState detector;
  RuleProgress progress;
};

struct ControllerState {
  std::string schedule;  // Its text.
  std::vector<RuleState> rules;
  RunState run;
};

}  // namespace paceline
