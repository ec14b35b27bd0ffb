// Whether a run has recovered from what Divergence fired on: by itself, or after a rollback.
#pragma once

#include <algorithm>

#include "paceline/detectors/divergence/history.hpp"

namespace paceline::divergence {

// Trouble that has been fired on.
struct Episode {
  double worst = 0;   // Its highest level.
  double margin = 0;  // The threshold's from before it, since the trouble swells the noise.

  // Takes in the last `width` blocks, and says whether they have all recovered.
  bool ends_with(const History& history, double best, std::size_t width);

  void store(Archive& archive);
};

// A model that dies again just after a rollback shows no rise, since it never gets below the
// untrained level. So it is given a level that any working model reaches, and a time to reach it.
class RecoveryGoal {
 public:
  void set(const History& history);  // At a rollback, before the history forgets the trouble.
  // When a rise is taken for sound. The goal counts only if a rollback comes after all.
  void set_for_later(const History& history) {
    set(history);
    is_missed_ = true;
  }
  void add_rate(double rate) { spent_ = std::min(spent_ + rate, effort_); }

  // True once, when the wait is over and the last `width` blocks all fall short. `given` counts
  // the values so far.
  bool is_newly_missed(const History& history, std::size_t width, std::int64_t given);

  double level() const { return level_; }

  void store(Archive& archive);

 private:
  double level_ = 0;
  std::int64_t wait_ = 0;  // In values, or 0 if there has been no rollback.
  double effort_ = 0;      // The same wait as a sum of rates, since a lower rate needs longer.
  double spent_ = 0;       // That sum since the last rollback, up to `effort_`.
  bool is_missed_ = false;
};

}  // namespace paceline::divergence
