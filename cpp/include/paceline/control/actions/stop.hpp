#pragma once

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Stop : public ActionOf<Stop> {
 public:
  static constexpr const char* kName = "Stop";
  static constexpr const char* kDoc =
      R"(Ask the host to end the run, by setting the controller's `stopped`.

>>> c = Controller(0.1, Rule(NonFinite(), Stop()))
>>> c.advance(float("nan")), c.stopped
(0.1, True))";
  static constexpr bool kSteers = false;

  static auto parameters() { return std::tuple(); }

  struct Effect : NoEffect {
    bool stopped = false;

    void plan_changed(RateState&, PlanChange) { stopped = false; }
    void store(Archive& archive) { archive.field("stopped", stopped); }
  };

  bool perform(RateState& run, const Cause& cause) const;
};

}  // namespace paceline
