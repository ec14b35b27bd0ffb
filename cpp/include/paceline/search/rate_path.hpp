#pragma once

#include <vector>

#include "paceline/schedule/schedule.hpp"
#include "paceline/search/range_test.hpp"
#include "paceline/state/archive.hpp"

namespace paceline {

// The learning rates that a search has used, and those that it plans to use next.
//
// It is a list of knots (step, rate) in the order of their steps. The rate changes geometrically
// from one knot to the next, and is constant after the last. Two knots on one step are a jump.
// Every method but add() and store() requires at least one knot.
class RatePath {
 public:
  static constexpr std::size_t kMaxSize = 8 * RangeTest::kMaxBlocks;  // In knots.

  // The rate of every knot is clamped to this range.
  static constexpr double kLowestRate = 1e-300;
  static constexpr double kHighestRate = 1000;

  // Appends a knot. Requires that `step` is not before the last knot.
  void add(double step, double rate);

  // Drops what was planned after `step`, so that the last knot is at that step.
  void cut_at(double step);

  Schedule schedule() const;
  double rate_at(double step) const { return schedule()(step); }
  double last_rate() const { return rates_.back(); }

  // Whether it may have too little room for the knots that one more decision adds.
  bool is_nearly_full() const;

  void store(Archive& archive);

 private:
  // Whether the last knot would change no rate, once (step, rate) has been appended.
  bool is_last_knot_redundant(double step, double rate) const;
  void drop_last_knot();

  std::vector<double> steps_;
  std::vector<double> rates_;
};

}  // namespace paceline
