// All that a Controller keeps in order to guard a run. controller_guard.cpp has the decisions.
#pragma once

#include "paceline/control/guard/loss_record.hpp"
#include "paceline/control/guard/rollback_trial.hpp"
#include "paceline/control/guard/trial_queue.hpp"

namespace paceline {

// What the program or trainer that drives a controller can do for the guard.
struct HostAbilities {
  bool has_weights = false;            // It can reach the weights, and so does each GuardTask.
  bool drops_updates = false;          // It may drop an update whose gradient is not finite.
  std::int64_t updates_at_a_time = 1;  // Updates in one call, during which it cannot restore.
};

// What the guard needs from a host that can reach the weights. The host does it between two
// updates, and then reports to the controller.
enum class GuardTask {
  none,
  check_weights,    // Say whether they are finite.
  try_old_weights,  // Set the current ones aside, and restore those from before the trial's onset.
  return_to_current,  // Restore those that were set aside.
  keep_old_weights,  // Answer the rollback's request with those in the model, as they have trained.
};

struct GuardState {
  struct OpenTrial {
    Alarm alarm;
    std::optional<RollbackTrial> comparison;  // From when the old weights are in the model.
  };

  // The gradients that were not finite, and whose updates were therefore dropped.
  std::int64_t dropped = 0;

  // The latest run of updates that did not land: dropped, or skipped by a gradient scaler.
  std::int64_t failed_in_a_row = 0;
  std::int64_t first_failed = 0;
  bool has_updated_since_rollback = true;

  // The count of updates at which the run has made up those that the latest rollback undid.
  std::optional<std::int64_t> made_up_at;

  LossRecord losses;
  TrialQueue queue;
  std::optional<OpenTrial> trial;
  bool holds_old_weights = false;  // The current ones are set aside.
  GuardTask trial_task = GuardTask::none;

  // A rule has fired on losses that are not finite, which sound weights can give too.
  std::optional<Alarm> non_finite_alarm;

  // After a load, the onset of a trial that was open at the save. It cannot be taken up again.
  std::optional<std::int64_t> interrupted_trial;

  // Whether this loss has shown that it rises with no harm done.
  bool rises_by_design() const { return queue.has_lost_a_trial() || losses.keeps_collapsing(); }

  void close_trial();  // With no task left for the host.
  void store(Archive& archive);
};

}  // namespace paceline
