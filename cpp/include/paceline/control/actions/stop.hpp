#pragma once

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Stop : public ActionOf<Stop> {
 public:
  static constexpr const char* kName = "Stop";
  static constexpr const char* kDoc =
      R"(Ask the training loop to end the run, by setting the controller's `stopped`.

Args:
    after: How many steps later the run stops. Of two such stops, the one that is due first counts.

Example:
    >>> controller = Controller(0.1, Rule(NonFinite(), Stop()))
    >>> _ = controller.advance(float("nan"))
    >>> controller.stopped
    True)";
  static constexpr bool kSteers = false;

  explicit Stop(std::int64_t after = 0);

  std::int64_t after() const { return after_; }

  static auto parameters() { return std::tuple(defaulted("after", &Stop::after, 0)); }

  struct Effect : NoEffect {
    bool stopped = false;
    std::optional<std::int64_t> due;  // The step of a stop that is yet to come.

    void moved(RateState& run) {
      if (due) stop_if_due(run);
    }
    void plan_changed(RateState&, PlanChange) { *this = {}; }
    void store(Archive& archive);

    void stop_if_due(RateState& run);
  };

  bool perform(RateState& run, const Cause& cause) const;

 private:
  std::int64_t after_;
};

}  // namespace paceline
