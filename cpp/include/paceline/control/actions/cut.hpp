#pragma once

#include <algorithm>

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Cut : public ActionOf<Cut> {
 public:
  static constexpr const char* kName = "Cut";
  static constexpr const char* kDoc =
      R"(Multiply the schedule by `factor` from now on.

With `scale` the product of the cuts, the rate is `max(scheduled * scale, min(floor, scheduled))`.
So a floor limits the cuts, and never lifts a warm-up. A cut that finds the rate at its floor
changes nothing.

Args:
    factor: What the rate is multiplied by. It must be above 0 and below 1.
    floor: The rate below which the cuts do not go. The latest cut that took effect sets it.
    stop_at_floor: Whether a cut that finds the rate at its floor stops the run. It does so only if
        the rate will not come back above the floor, so not in a warm-up or in a cycle's trough.

Example:
    >>> controller = Controller(0.1)
    >>> [controller.apply(Cut(0.5, floor=0.04)) for _ in range(3)]
    [0.05, 0.04, 0.04])";

  explicit Cut(double factor, double floor = 0, bool stop_at_floor = false);

  double factor() const { return factor_; }
  double floor() const { return floor_; }
  bool stop_at_floor() const { return stop_at_floor_; }

  static auto parameters() {
    return std::tuple(required("factor", &Cut::factor), defaulted("floor", &Cut::floor, 0),
                      defaulted("stop_at_floor", &Cut::stop_at_floor, false));
  }

  struct Effect : NoEffect {
    double scale = 1;
    double floor = 0;  // That of the latest cut that took effect.

    double scaled(double rate, std::int64_t) const {
      return std::max(rate * scale, std::min(floor, rate));
    }
    void store(Archive& archive);
  };

  bool perform(RateState& run, const Cause& cause) const;
  bool would_stop(const RateState& run) const;

 private:
  bool reaches_floor(const RateState& run, double scheduled) const;  // Under the cuts so far.
  bool is_warming_up_to_floor(const RateState& run) const;

  double factor_, floor_;
  bool stop_at_floor_;
};

}  // namespace paceline
