#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"

namespace paceline {

Rewarm::Rewarm(std::int64_t steps) : steps_(checked_count("Rewarm: steps", steps, 1)) {}

bool Rewarm::perform(RateState& run, const Cause& cause) const {
  if (run.effect<Anneal>().start) return false;
  run.effect<Rewarm>() = {{}, run.step(), steps_};
  run.record("rewarm", cause);
  return true;
}

// Once left, by either end, it is not met again after a seek.
void Rewarm::Effect::moved(RateState& run) {
  if (steps > 0 && (run.step() - start >= steps || run.step() < start)) *this = {};
}

void Rewarm::Effect::store(Archive& archive) {
  archive.count("start", start);
  archive.count("steps", steps);
}

}  // namespace paceline
