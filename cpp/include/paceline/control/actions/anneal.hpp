#pragma once

#include "paceline/control/actions/action.hpp"
#include "paceline/schedule/shape.hpp"

namespace paceline {

class Anneal : public ActionOf<Anneal> {
 public:
  static constexpr const char* kName = "Anneal";
  static constexpr const char* kDoc =
      R"(Take the current rate to `to` over `steps` as a cooldown, and then stop the run.

An anneal overrides a pin, and a second anneal does not restart it. If it finds the rate at 0 or on
the first step of a warm-up, it waits until the rate has stopped rising. If the schedule has already
ended at 0, it stops the run at once.

Args:
    steps: The length of the cooldown. It must be at least 1.
    shape: The shape of the cooldown, as in `piecewise`. It is "linear", "cosine", "sqrt" (the
        "1-sqrt" cooldown), "hold", or "geometric", which needs `to` to be above 0.
    to: The rate at the end of the cooldown.

Example:
    >>> controller = Controller(0.5)
    >>> controller.apply(Anneal(2, to=0.25))
    0.5
    >>> [controller.advance() for _ in range(2)]
    [0.375, 0.25]
    >>> controller.stopped
    True)";

  explicit Anneal(std::int64_t steps, Shape shape = Shape::linear, double to = 0);

  std::int64_t steps() const { return steps_; }
  Shape shape() const { return shape_; }
  double to() const { return to_; }

  static auto parameters() {
    return std::tuple(required("steps", &Anneal::steps),
                      defaulted("shape", &Anneal::shape, Shape::linear, Passing::optional),
                      defaulted("to", &Anneal::to, 0));
  }

  struct Effect : NoEffect {
    std::int64_t steps = 0;  // 0 when none has been asked for.
    Shape shape = Shape::linear;
    double to = 0;
    std::optional<std::int64_t> start;  // Empty while it waits for a rate to start from.
    double from_rate = 0;
    bool needs_order =
        false;  // The schedule has changed, so it ends if its line leaves the control file.

    double replaced(double rate, std::int64_t step) const { return start ? at(step) : rate; }
    std::optional<std::int64_t> holds_since() const { return start; }
    void moved(RateState& run) {
      if (steps > 0) go_on(run, {});
    }
    void plan_changed(RateState& run, PlanChange change);
    void store(Archive& archive);

    double at(std::int64_t step) const;
    void go_on(RateState& run, const Cause& cause);
  };

  bool perform(RateState& run, const Cause& cause) const;

 private:
  std::int64_t steps_;
  Shape shape_;
  double to_;
};

}  // namespace paceline
