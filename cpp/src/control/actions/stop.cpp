#include "paceline/control/run.hpp"

namespace paceline {

bool Stop::perform(Run& run, const Cause& cause) const {
  if (std::exchange(run.effect<Stop>().stopped, true)) return false;
  run.record(EventKind::stop, cause);
  return true;
}

}  // namespace paceline
