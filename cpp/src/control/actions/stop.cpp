#include "paceline/control/rate_state.hpp"

namespace paceline {

bool Stop::perform(RateState& run, const Cause& cause) const {
  if (std::exchange(run.effect<Stop>().stopped, true)) return false;
  run.record("stop", cause);
  return true;
}

}  // namespace paceline
