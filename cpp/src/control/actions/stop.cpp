#include <algorithm>

#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"

namespace paceline {

Stop::Stop(std::int64_t after) : after_(checked_count("Stop: after", after, 0)) {}

bool Stop::perform(RateState& run, const Cause& cause) const {
  Effect& effect = run.effect<Stop>();
  if (effect.stopped) return false;
  if (after_ > 0) {
    const std::int64_t due = std::min(run.step() + after_, effect.due.value_or(kMaxCount));
    return std::exchange(effect.due, due) != due;
  }
  effect.stopped = true;
  effect.due.reset();
  run.record("stop", cause);
  return true;
}

void Stop::Effect::stop_if_due(RateState& run) {
  if (run.step() >= *due) Stop().perform(run, {});
}

void Stop::Effect::store(Archive& archive) {
  archive.field("stopped", stopped);
  if (archive.loading() ? archive.has("due") : due.has_value()) archive.count("due", due);
}

}  // namespace paceline
