#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"

namespace paceline {
namespace {

constexpr double kRepeatFactor = 0.5;

// Trouble has soon come back if it begins within so many updates of the last trouble's onset, or
// within this share of the run up to that onset.
constexpr std::int64_t kSoonUpdates = 1000;
constexpr double kSoonShare = 0.1;

bool is_soon_after(std::int64_t earlier, std::int64_t onset) {
  const auto share = static_cast<std::int64_t>(kSoonShare * static_cast<double>(earlier));
  return onset - earlier <= std::max(kSoonUpdates, share);
}

}  // namespace

Rollback::Rollback(std::optional<double> factor, std::int64_t limit)
    : limit_(checked_count("Rollback: limit", limit, 0)) {
  if (!factor) return;
  factor_ = checked_within("Rollback: factor", checked_positive("Rollback: factor", *factor), 0, 1);
}

bool Rollback::perform(RateState& run, const Cause& cause) const {
  Effect& effect = run.effect<Rollback>();
  const std::int64_t onset = cause.since.value_or(0);
  effect.ask(run, onset);
  if (effect.count >= limit_) {
    if (!Stop().perform(run, cause)) return true;
    run.notify("The run stops at step " + std::to_string(run.step()) + ": the limit of " +
               std::to_string(limit_) + " rollbacks is used up, and it has been in trouble since " +
               "update " + std::to_string(onset) +
               ". The weights go back to before that. Go on from them with a lower rate");
    return true;
  }
  ++effect.count;
  const std::optional<std::int64_t> earlier = std::exchange(effect.last_onset, onset);
  const bool is_repeat = earlier && is_soon_after(*earlier, onset);
  const double factor = factor_.value_or(is_repeat ? kRepeatFactor : 1);
  // The floor and an anneal are cut too, or they would hold the rate at which the run blew up.
  run.effect<Cut>().scale *= factor;
  run.effect<Cut>().floor *= factor;
  run.effect<Anneal>().from_rate *= factor;
  run.effect<Anneal>().to *= factor;
  run.record("rollback", cause);
  return true;
}

void Rollback::Effect::ask(RateState& run, std::int64_t onset) {
  request = std::min(onset, request.value_or(onset));
  moves = 0;
  run.abandoned_since = onset;
}

void Rollback::Effect::warn_of_request(RateState& run) const {
  run.notify("The plan asked for the weights from before update " + std::to_string(*request) +
             ", and nothing has restored them. Call take_rollback() after each update, and go " +
             "back when it returns a number");
}

void Rollback::Effect::store(Archive& archive) {
  archive.count("count", count);
  archive.count("request", request);
  archive.count("last_onset", last_onset);
}

}  // namespace paceline
