#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"

namespace paceline {

Rollback::Rollback(double factor, std::int64_t limit)
    : factor_(
          checked_within("Rollback: factor", checked_positive("Rollback: factor", factor), 0, 1)),
      limit_(checked_count("Rollback: limit", limit, 0)) {}

bool Rollback::perform(RateState& run, const Cause& cause) const {
  Effect& effect = run.effect<Rollback>();
  const std::int64_t onset = cause.since.value_or(0);
  if (effect.count >= limit_ || onset < effect.reach) {
    if (!Stop().perform(run, cause)) return false;
    const std::string why = effect.count >= limit_
                                ? "the limit of " + std::to_string(limit_) + " rollbacks is used up"
                                : "no snapshot is older than that";
    run.notify("The run stops at step " + std::to_string(run.step()) +
               ": it has been in trouble since update " + std::to_string(onset) + ", and " + why +
               ". Resume from an earlier checkpoint, with a lower rate");
    return true;
  }
  ++effect.count;
  effect.request = std::min(onset, effect.request.value_or(onset));
  effect.moves = 0;
  // Neither a floor nor an anneal may keep the rate at which the run blew up.
  run.effect<Cut>().scale *= factor_;
  run.effect<Cut>().floor *= factor_;
  run.effect<Anneal>().from_rate *= factor_;
  run.effect<Anneal>().to *= factor_;
  run.abandoned_since = onset;
  run.record("rollback", cause);
  return true;
}

void Rollback::Effect::warn_of_request(RateState& run) const {
  run.notify("A rule asked for the weights from before update " + std::to_string(*request) +
             ", and nothing has restored them. Call take_rollback() after each update, and go " +
             "back when it returns a number");
}

void Rollback::Effect::store(Archive& archive) {
  archive.count("count", count);
  archive.count("request", request);
}

}  // namespace paceline
