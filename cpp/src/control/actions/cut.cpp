#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"

namespace paceline {

Cut::Cut(double factor, double floor, bool stop_at_floor)
    : factor_(checked_share("Cut: factor", factor)),
      floor_(checked_at_least("Cut: floor", floor, 0)),
      stop_at_floor_(stop_at_floor) {}

bool Cut::perform(RateState& run, const Cause& cause) const {
  if (would_stop(run)) return Stop().perform(run, cause);
  // Without a floor, a cut at a rate of 0, where a warm-up starts, still scales what follows.
  if ((floor_ > 0 || stop_at_floor_) && reaches_floor(run, run.scheduled())) {
    if (!stop_at_floor_ || is_warming_up_to_floor(run)) return false;
  }
  Effect& cuts = run.effect<Cut>();
  cuts.scale *= factor_;
  cuts.floor = floor_;
  run.record("cut", cause);
  return true;
}

bool Cut::would_stop(const RateState& run) const {
  if (!stop_at_floor_ || !reaches_floor(run, run.scheduled())) return false;
  // In the trough of a cycle, the peaks ahead are still there to be cut.
  return !is_warming_up_to_floor(run) && reaches_floor(run, run.highest_ahead());
}

// Four cuts of 0.1 take 0.1 to 1.0000000000000003e-05, which is meant to be at a floor of 1e-5.
bool Cut::reaches_floor(const RateState& run, double scheduled) const {
  return run.effect<Cut>().scaled(scheduled, 0) <= floor_ * (1 + 1e-12);
}

bool Cut::is_warming_up_to_floor(const RateState& run) const {
  return run.scheduled() <= floor_ && run.is_about_to_rise();
}

void Cut::Effect::store(Archive& archive) {
  archive.within("scale", scale, 0, 1);
  archive.finite("floor", floor);
  archive.require(floor >= 0, "floor", "be at least 0");
}

}  // namespace paceline
