// The updates whose losses the rules have yet to see, oldest first.
//
// A loss that is on a device lies in a slot of the host's buffer. Once a period the host sends that
// buffer on its way, and a period later it hands over the values that have arrived.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

namespace paceline {

// How many gradients a host has checked for one update, and how many of those were not finite, so
// that it dropped them. There are several if an optimizer steps more often than the plan.
struct Gradients {
  std::int64_t checked = 0, dropped = 0;
};

// One call of the host's: an update that was made, or skipped by a gradient scaler.
struct Update {
  std::int64_t index = 0, step = 0, by = 0;
  double rate = 0;
  bool is_skipped = false;
  bool then_rose = false;  // The rate rose before the next update.
  std::optional<double> loss;
  Gradients gradients;
};

inline constexpr std::size_t kNoSlot = SIZE_MAX;

struct DeferredUpdate : Update {
  std::size_t slot = 0;
  bool loss_is_in_slot = false;
  bool skip_is_in_slot = false;  // A fused optimizer skips on the device.
  bool drops_are_in_slot = false;
  bool must_be_undone = false;  // It was counted as made, and its slot has shown that it was not.
  bool is_sent = false;
};

class DeferredLosses {
 public:
  using Slots = std::vector<std::optional<double>>;

  std::deque<DeferredUpdate> updates;

  void mark_sent();

  // Takes the slots' values for the updates that are sent, or for those that are not. With
  // `are_means`, which are over the ranks, they also replace the losses and the drops that the
  // host gave.
  void fill(bool sent, const Slots& losses, const Slots& drops, const Slots& skips, bool are_means);

  // After a load, which has every loss on the host: numbers the slots of the current period.
  void align(std::int64_t ticks, std::int64_t period);
};

}  // namespace paceline
