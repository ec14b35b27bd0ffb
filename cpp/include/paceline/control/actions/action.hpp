// What an action is. It is an immutable value that describes itself (parameters.hpp), and has
//
//   bool perform(RateState&, const Cause&) const   which says whether it changed anything
//   struct Effect : NoEffect                       all that actions of its kind have done to a run
//
// Constructors throw std::invalid_argument for a bad argument.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "paceline/state/archive.hpp"
#include "paceline/state/parameters.hpp"

namespace paceline {

class RateState;

// What is known of the trouble behind a rollback.
enum class Trouble {
  unspecified,
  finite_rise,  // It may be how the run behaves, so it never stops one.
  still_stuck,  // No update has landed since the last rollback, so the rate is not at fault.
};

struct Cause {
  std::string_view metric;
  std::optional<double> value;
  std::optional<std::int64_t> since;  // The update at which the trouble began.
  Trouble trouble = Trouble::unspecified;
  bool is_data_at_fault = false;  // If so, a lower rate would not have helped.
};

// How a plan differs from the one whose state it has loaded.
struct PlanChange {
  bool schedule;  // Otherwise only the rules do.
};

struct NoEffect {
  // The rate passes through each effect's scaled(), then any pin, then each effect's replaced().
  double scaled(double rate, std::int64_t /*step*/) const { return rate; }
  double replaced(double rate, std::int64_t /*step*/) const { return rate; }

  // The step since which it has taken the rate away from the plan's shape, if it has.
  std::optional<std::int64_t> holds_since() const { return std::nullopt; }

  void moved(RateState&) {}  // The run is at a new step.
  void plan_changed(RateState&, PlanChange) {}
};

template <class A>
struct ActionOf {
  // Rules whose action steers the rate rest while something else holds it, as a pin does. The
  // others guard the run, and are always fed.
  static constexpr bool kSteers = true;

  static auto readings() { return std::tuple(); }
  std::string text() const { return text_of(static_cast<const A&>(*this)); }
};

}  // namespace paceline
