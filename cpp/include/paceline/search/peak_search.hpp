// The plan behind `auto`: climb until the loss stops falling, hold that rate, and decay to 0.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "paceline/detectors/plateau.hpp"
#include "paceline/schedule/schedule.hpp"
#include "paceline/search/fall_check.hpp"
#include "paceline/search/range_test.hpp"

namespace paceline {

class PeakSearch {
 public:
  // With no `steps`, the peak is held until the loss reaches a plateau.
  PeakSearch(std::optional<std::int64_t> steps, std::optional<double> ceiling);

  // The rates so far, and those now intended. A climb goes only a little past the latest loss.
  Schedule schedule() const;

  enum class Phase {
    fast_climb,  // Through the rates that are too small to do anything, until the loss falls.
    slow_climb,  // Until the loss stops falling.
    hold,        // At the peak. With `steps`, the schedule then decays by itself.
    cooldown,    // With no `steps`, after a plateau.
    stopped,     // The loss never fell, and there was no rate to go on at.
  };

  // What the host can do if the loss never falls.
  struct Fallback {
    bool can_restore = false;        // The weights that the run started from.
    std::optional<double> own_rate;  // The optimizer's. Requires that it is positive.
  };

  struct Outcome {
    bool replanned = false;      // Whether schedule() has changed, which it does only from `now`.
    std::optional<double> peak;  // Just found. A rate that was only guessed is not given.
    std::string notice;          // A warning for the user, or empty.
    bool restores = false;       // The starting weights must be restored.
    bool stops = false;          // The run must stop.
  };

  // Takes each update's loss, in order and perhaps late. `now` is the controller's step.
  Outcome observe(const Observation& seen, std::int64_t now, const Fallback& fallback);

  // The weights have gone back, so the latest losses no longer describe them.
  Outcome forget(std::int64_t now);

  bool is_searching() const { return phase_ == Phase::fast_climb || phase_ == Phase::slow_climb; }

  // The step at which the search stops the run, once that is known.
  std::optional<std::int64_t> end() const;

  // The most losses that may come at a time without slowing the search, if it has a limit.
  std::optional<std::int64_t> longest_period() const;

  std::optional<std::int64_t> steps() const { return steps_; }
  std::optional<double> ceiling() const { return ceiling_; }

  // A state that was saved under other `steps` keeps its peak, and decays by these.
  void store(Archive& archive);

 private:
  // How fast the losses come, and how late. All in the units of the step.
  struct Arrivals {
    std::int64_t count = 0, first = 0, last = 0, lag = 0;

    void add(std::int64_t step, std::int64_t now);
    double stride() const;  // From one loss to the next.
    void store(Archive& archive);
  };

  // The rates up to the end of the search: geometric between corners.
  struct Path {
    std::vector<double> steps, rates;

    double at(double step) const { return schedule()(step); }
    Schedule schedule() const;
    void add(double step, double rate);
    void cut_at(double step);  // Drops what was intended after it.
    void store(Archive& archive);
  };

  bool is_too_short() const;
  bool is_lag_costly() const;
  double horizon() const;
  double block_length() const;
  double decade_length(bool is_slow) const;
  double caution() const;  // How many times longer than that a decade should now take.
  double highest_rate() const;
  double harmless_rate() const;
  bool has_waited_at_harmless_rate() const;
  double last_sound_rate() const;  // Of the latest block of finite losses, or 0.
  bool is_out_of_time(std::int64_t now) const;

  Outcome search(const Observation& seen, std::int64_t now);
  Outcome take_non_finite(double rate, std::int64_t now);
  Outcome climb_fast(double rate, std::int64_t now);
  Outcome climb_slowly(double rate, std::int64_t now);
  Outcome await_plateau(const Observation& seen, std::int64_t now);

  Outcome climb_on(std::int64_t now, bool is_slow);
  void step_back(std::int64_t now, double rate);
  Outcome accept_peak(std::int64_t now, double peak, std::string notice = {});
  Outcome give_up(std::int64_t now, const std::string& reason);
  double hold_at(std::int64_t now, double rate, double warmup);  // Returns it, within the ceiling.

  std::optional<std::int64_t> steps_;
  std::optional<double> ceiling_;

  Fallback fallback_;  // As of the latest loss. Not stored.

  Phase phase_ = Phase::fast_climb;
  Arrivals arrivals_;
  Path path_;
  RangeTest range_test_;
  FallCheck fall_;
  std::int64_t block_from_ = 0;
  std::int64_t fresh_from_ = 0;  // Late losses from before this step are of rates since given up.
  std::int64_t non_finite_ = 0;  // In a row.
  bool has_retreated_ = false, told_of_lag_ = false, was_too_short_ = false;
  std::int64_t settled_at_ = 0, cooling_from_ = 0;  // Where the search ended, and the hold.
  Plateau plateau_;
};

}  // namespace paceline
