#pragma once

#include <cstdint>
#include <optional>

#include "paceline/search/arrivals.hpp"

namespace paceline {

// How long the parts of a search take, given the length of the run and how the losses arrive.
// Lengths are in the unit of the step. A decade is a rise of the rate by a factor of 10.
class Pacing {
 public:
  // `run_length` is empty for a run that has no set end.
  Pacing(std::optional<std::int64_t> run_length, const Arrivals& arrivals);

  // Whether the run has too few losses for a search, or they arrive too late.
  bool is_run_too_short() const;

  // Whether the losses arrive so late that the search will take much of the run.
  bool is_lag_costly() const;

  // The most losses that may arrive at a time without slowing the search, if there is a limit.
  std::optional<std::int64_t> longest_period() const;

  // The length of a block, which is the losses that are averaged for one decision.
  double block_length() const;

  // The length of a decade of either climb. `losses_for_noise` is how many losses it takes to see a
  // fall through the noise, or 0 if the noise need not slow the climb.
  double fast_decade_length(double losses_for_noise) const;
  double slow_decade_length(double losses_for_noise) const;

  // The length of a decade of the fast climb before any loss has arrived. Requires a run length.
  double first_decade_length() const;

  // How far ahead a climb is planned: until more losses should have arrived, and no further, so
  // that the rate stops rising if none do.
  double lookahead() const;

  // The length of the warm-up to a peak that is above the rate in use.
  double warmup_length() const;

 private:
  // The length that the parts of the search are shares of. It is the run's, unless that is long.
  double horizon() const;

  std::optional<std::int64_t> run_length_;
  double spacing_;  // The steps from one loss to the next.
  double lag_;      // The most steps by which a loss has been late.
};

}  // namespace paceline
