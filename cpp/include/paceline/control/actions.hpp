// What a rule can do to a run. Constructors throw std::invalid_argument for a bad argument.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "paceline/schedule/shape.hpp"

namespace paceline {

// Multiplies the schedule by `factor` from now on, but takes the rate no lower than `floor`.
class Cut {
 public:
  explicit Cut(double factor, double floor = 0, bool stop_at_floor = false);

  double factor() const { return factor_; }
  double floor() const { return floor_; }
  bool stop_at_floor() const { return stop_at_floor_; }
  std::string text() const;

 private:
  double factor_, floor_;
  bool stop_at_floor_;
};

// Takes the current rate to 0 over `steps`, and then stops the run.
class Anneal {
 public:
  explicit Anneal(std::int64_t steps, Shape shape = Shape::linear);

  std::int64_t steps() const { return steps_; }
  Shape shape() const { return shape_; }
  std::string text() const;

 private:
  std::int64_t steps_;
  Shape shape_;
};

struct Stop {
  std::string text() const { return "Stop()"; }
};

using Action = std::variant<Cut, Anneal, Stop>;

}  // namespace paceline
