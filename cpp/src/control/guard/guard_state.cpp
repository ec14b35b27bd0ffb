#include "paceline/control/guard/guard_state.hpp"

namespace paceline {

void GuardState::close_trial() {
  trial.reset();
  holds_old_weights = false;
  trial_task = GuardTask::none;
  non_finite_alarm.reset();
}

void GuardState::store(Archive& archive) {
  archive.count("dropped", dropped);
  archive.count("failed_in_a_row", failed_in_a_row);
  archive.count("first_failed", first_failed);
  archive.field("has_updated_since_rollback", has_updated_since_rollback);
  archive.field("losses", losses);
  archive.field("queue", queue);
  std::optional<std::int64_t> onset = trial ? std::optional(trial->alarm.onset) : std::nullopt;
  archive.count("on_trial_since", onset);
  if (archive.loading()) interrupted_trial = onset;
  if (!archive.loading() || archive.has("made_up_at")) archive.count("made_up_at", made_up_at);
}

}  // namespace paceline
