#pragma once

#include "paceline/control/actions/action.hpp"

namespace paceline {

class Rewarm : public ActionOf<Rewarm> {
 public:
  static constexpr const char* kName = "Rewarm";
  static constexpr const char* kDoc =
      R"(Warm up again. The rate drops to 0, and climbs in a line back to the plan's rate.

It does nothing once an anneal has begun.

Args:
    steps: The length of the climb. It must be at least 1.

Example:
    >>> controller = Controller(0.5)
    >>> controller.apply(Rewarm(2))
    0.0
    >>> [controller.advance() for _ in range(3)]
    [0.25, 0.5, 0.5])";

  explicit Rewarm(std::int64_t steps);

  std::int64_t steps() const { return steps_; }

  static auto parameters() { return std::tuple(required("steps", &Rewarm::steps)); }

  struct Effect : NoEffect {
    std::int64_t start = 0, steps = 0;

    double scaled(double rate, std::int64_t step) const {
      if (step - start >= steps || step < start) return rate;
      return rate * (static_cast<double>(step - start) / static_cast<double>(steps));
    }
    void moved(RateState& run);
    void store(Archive& archive);
  };

  bool perform(RateState& run, const Cause& cause) const;

 private:
  std::int64_t steps_;
};

}  // namespace paceline
