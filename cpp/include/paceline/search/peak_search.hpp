// The plan behind `auto`: raise the rate until the loss stops falling, hold that rate, and decay to
// 0.
//
// 1. A fast climb starts at 1e-7, and gains a decade in each 1.2% of the run. It ends when the loss
//    has clearly fallen.
// 2. A slow climb starts from half that rate, and gains a decade in each 12% of the run. As the
//    fall sinks into the noise it slows by up to four times, because rates past the bottom do
//    lasting harm. It ends when the log loss has stopped falling, or when the loss jumps.
// 3. The peak is 1.1 times the lowest rate at which the smoothed loss came near its best. If the
//    loss has turned up sharply, the peak is lowered by up to half.
// 4. The rate holds until 60% of the run, and then falls in a line to 0.
//
// Both climbs slow down if the losses are few or late, and the fast one if they are noisy. The rate
// goes only a little past the latest loss that has come, so with no losses it stays at or below
// 1e-5. A fall is false, and the search gives up, if it is undone in over a quarter of the slow
// climb, or if the loss has no level (stats/loss_level.hpp).
//
// PeakSearch makes the decisions, with these parts:
//
//   Arrivals    how often the losses arrive, and how late
//   Pacing      how long a block of losses and a decade of rates take
//   RatePath    the rates that have been used, and those that are planned
//   RangeTest   what the losses of a climb show
//   FallCheck   whether a fall of the loss was real
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "paceline/detectors/plateau.hpp"
#include "paceline/schedule/schedule.hpp"
#include "paceline/search/arrivals.hpp"
#include "paceline/search/fall_check.hpp"
#include "paceline/search/pacing.hpp"
#include "paceline/search/range_test.hpp"
#include "paceline/search/rate_path.hpp"

namespace paceline {

// Wherever a method takes `now`, that is the controller's step. It is ahead of the step of the
// latest loss, by more if the losses arrive late.
class PeakSearch {
 public:
  // `steps` is the length of the run. With none, the peak is held until the loss reaches a plateau.
  // The rate never passes `ceiling`.
  PeakSearch(std::optional<std::int64_t> steps, std::optional<double> ceiling);

  // The rates so far, and those now planned. A climb is planned only a little past the latest loss.
  Schedule schedule() const;

  enum class Phase {
    fast_climb,  // The rate rises quickly through values too small to matter, until the loss falls.
    slow_climb,  // The rate rises slowly, until the loss stops falling.
    hold,        // The rate is at its peak. With `steps`, the schedule includes the decay to 0.
    cooldown,    // With no `steps`, the rate falls to 0 after a plateau.
    stopped,     // The loss never fell, and the host has no rate of its own to go on with.
  };

  // What the host can do if the loss never falls.
  struct Fallback {
    bool can_restore = false;        // Whether it can restore the weights that the run began with.
    std::optional<double> own_rate;  // The optimizer's own rate, if known. It must be positive.
  };

  // What the controller must do after a call.
  struct Outcome {
    bool replanned = false;      // Whether schedule() has changed, which it does only from `now`.
    std::optional<double> peak;  // The peak that has just been found. A mere guess is not given.
    std::string notice;          // A warning for the user, or empty.
    bool restores = false;       // Whether the starting weights must be restored.
    bool stops = false;          // Whether the run must stop.
  };

  // Takes the loss of an update. The losses must come in order, and may be late.
  Outcome observe(const Observation& seen, std::int64_t now, const Fallback& fallback);

  // Drops the latest losses after a rollback, since they do not describe the restored weights.
  Outcome forget(std::int64_t now);

  bool is_searching() const { return phase_ == Phase::fast_climb || phase_ == Phase::slow_climb; }

  // The step at which the search stops the run, once that is known.
  std::optional<std::int64_t> end() const;

  // The most losses that may arrive at a time without slowing the search, if there is a limit.
  std::optional<std::int64_t> longest_period() const { return pacing().longest_period(); }

  std::optional<std::int64_t> steps() const { return steps_; }
  std::optional<double> ceiling() const { return ceiling_; }

  // A state that was saved under other `steps` keeps its peak, and decays by this search's `steps`.
  void store(Archive& archive);

 private:
  Pacing pacing() const { return Pacing(steps_, arrivals_); }

  // An outcome that says only that schedule() has changed.
  static Outcome replanned() { return {true, {}, {}}; }

  // peak_search.cpp: the plan after the search.
  Outcome await_plateau(const Observation& seen, std::int64_t now);

  // peak_search_climb.cpp: what each loss of a climb leads to.
  enum class Speed { fast, slow };
  Speed speed_of_phase() const { return phase_ == Phase::slow_climb ? Speed::slow : Speed::fast; }
  Outcome take_loss(const Observation& seen, std::int64_t now);
  Outcome take_non_finite_loss(double rate, std::int64_t now);
  Outcome take_finite_loss(const Observation& seen, std::int64_t now);
  // These two decide when a block has closed. `rate` is that of the block's last loss.
  Outcome judge_fast_climb(double rate, std::int64_t now);
  Outcome judge_slow_climb(double rate, std::int64_t now);

  // peak_search_climb.cpp: planning the next rates of a climb.
  Outcome climb_on(std::int64_t now, Speed speed);
  void step_back(std::int64_t now, double rate);  // Drops the rate at once, to at most `rate`.
  double decade_length(Speed speed) const;
  double slowdown() const;  // How many times longer than usual a decade should now take.

  // peak_search_climb.cpp: the ways in which a search ends.
  Outcome end_too_short(std::int64_t now);
  Outcome end_out_of_time(std::int64_t now);
  Outcome accept_peak(std::int64_t now, double peak, std::string notice = {});
  Outcome give_up(std::int64_t now, const std::string& reason);
  // Holds the lower of `rate` and the ceiling, and returns that. A rise takes `warmup` steps.
  double hold_at(std::int64_t now, double rate, double warmup);

  // peak_search_limits.cpp: how high and for how long a climb may go.
  double highest_rate() const;   // The limit that the phase and the ceiling set.
  double harmless_rate() const;  // The limit that keeps weights which cannot be restored from harm.
  bool has_waited_at_harmless_rate() const;
  double last_finite_rate() const;  // The rate of the latest block of finite losses, or 0.
  bool is_out_of_time(std::int64_t now) const;

  std::optional<std::int64_t> steps_;
  std::optional<double> ceiling_;

  Fallback fallback_;  // As given with the latest loss. It is not stored.

  Phase phase_ = Phase::fast_climb;
  Arrivals arrivals_;
  RatePath path_;
  RangeTest range_test_;
  FallCheck fall_;
  Plateau plateau_;  // Ends the hold of a run that has no `steps`.

  std::int64_t block_start_ = 0;  // The step of the first loss in the open block.
  // The step of the latest step back. Late losses from before it are of abandoned rates.
  std::int64_t stepped_back_at_ = 0;
  std::int64_t search_end_ = 0;      // The step at which the search ended.
  std::int64_t cooldown_start_ = 0;  // The step at which the hold ended.

  std::int64_t non_finite_in_a_row_ = 0;
  bool has_retreated_ = false;  // Whether non-finite losses have already caused a step back.
  bool has_warned_of_lag_ = false;
  bool was_too_short_ = false;  // Whether the search was skipped because the run is too short.
};

}  // namespace paceline
