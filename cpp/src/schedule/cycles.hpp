// Where the cycles of `sgdr` and `repeat` start: cycle k lasts period * growth^k + pause steps.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "schedule/intervals.hpp"

namespace paceline {

struct Cycle {
  double number;
  double start;
  double end;  // The start of the next.

  // Whether every step in [start, end) finds this cycle. Much later ones are so short, next to
  // their starts, that rounding makes them overlap.
  bool is_distinct() const { return number < 0x1p44; }
};

class Cycles {
 public:
  // Requires period > 0, growth >= 1 and pause >= 0.
  Cycles(double period, double growth, double pause);

  // The first cycles, listed when a short table of them reaches step 2^53. Otherwise there are
  // none, so that early steps and late steps cost the same.
  std::size_t listed() const { return listed_; }
  Cycle listed_cycle(std::size_t k) const {
    return {static_cast<double>(k), table_->start(k), table_->end(k)};
  }

  // The number of the listed cycle that holds `step`, or listed() if none does.
  std::size_t find_listed(double step) const { return table_ ? table_->find(step) : 0; }

  // The cycle that holds `step`, by formula. Requires find_listed(step) == listed().
  Cycle solve(double step) const;

  Cycle find(double step) const {
    const std::size_t k = find_listed(step);
    return k < listed_ ? listed_cycle(k) : solve(step);
  }

 private:
  double start_of(double number) const;
  double estimate_number(double step) const;

  double period_, growth_, pause_, log_growth_;
  bool whole_steps_;  // Every cycle lasts the same whole number of steps.
  std::optional<Intervals<GeometricBuckets>> table_;
  std::size_t listed_ = 0;
};

}  // namespace paceline
