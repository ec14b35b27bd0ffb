#pragma once

#include <cstdint>

#include "paceline/state/archive.hpp"

namespace paceline {

// How often the losses reach a search, and how late. Lengths are in the unit of the step, which may
// be updates or tokens.
class Arrivals {
 public:
  // Records that the loss of the update at `step` has arrived, with the controller at step `now`.
  void add(std::int64_t step, std::int64_t now);

  // How many losses have arrived since the start, or since the run last moved to an earlier step.
  std::int64_t count() const { return count_; }

  // The mean number of steps from one loss to the next, or 1 until that is known.
  double spacing() const;

  // The most steps by which any loss has been late.
  std::int64_t lag() const { return lag_; }

  void store(Archive& archive);

 private:
  std::int64_t count_ = 0;
  std::int64_t first_step_ = 0;  // The step of the first loss that count_ includes.
  std::int64_t last_step_ = 0;   // The step of the latest loss.
  std::int64_t lag_ = 0;
};

}  // namespace paceline
