#include <algorithm>

#include "arguments.hpp"
#include "paceline/control/rate_state.hpp"
#include "schedule/node.hpp"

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

// Undoes this much of the streak's cuts.
void lift(RateState& run, Rollback::Streak& streak, double factor) {
  if (factor <= 0) return;
  Cut::Effect& cuts = run.effect<Cut>();
  Anneal::Effect& anneal = run.effect<Anneal>();
  streak.factor = std::min(streak.factor / factor, 1.0);
  streak.last_factor = 1;
  cuts.scale = std::min(cuts.scale / factor, 1.0);
  anneal.from_rate = std::min(anneal.from_rate / factor, kLargest);
  // These two may have been set since, and so were not always cut.
  cuts.floor = std::max(cuts.floor, streak.floor * streak.factor);
  anneal.to = std::max(anneal.to, streak.anneal_to * streak.factor);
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
  const bool is_rise = cause.trouble == Trouble::finite_rise;
  if (effect.count >= limit_ && !is_rise) {
    if (!Stop().perform(run, cause)) return true;
    run.notify("The run stops at step " + std::to_string(run.step()) + ": the limit of " +
               std::to_string(limit_) + " rollbacks is used up, and it has been in trouble since " +
               "update " + std::to_string(onset) + ". The weights go back to before that. " +
               (cause.trouble == Trouble::still_stuck
                    ? "They could make no update either: look for NaN in the data, or an overflow"
                    : "Go on from them with a lower rate"));
    return true;
  }
  ++effect.count;
  const bool has_come_back = effect.is_repeat(onset);
  effect.last_onset = onset;
  const bool has_other_cause = cause.trouble == Trouble::still_stuck || cause.is_data_at_fault;
  const bool blames_rate = has_come_back && !has_other_cause;
  const double factor = factor_.value_or(blames_rate ? kRepeatFactor : 1);
  if (!has_come_back || !is_rise) effect.streak = {};
  if (is_rise) {
    if (effect.streak.count++ == 0) {
      effect.streak.floor = run.effect<Cut>().floor;
      effect.streak.anneal_to = run.effect<Anneal>().to;
    }
    effect.streak.factor *= factor;
    effect.streak.last_factor = factor;
  }
  // The floor and an anneal are cut too, or they would hold the rate at which the run blew up.
  run.effect<Cut>().scale *= factor;
  run.effect<Cut>().floor *= factor;
  run.effect<Anneal>().from_rate *= factor;
  run.effect<Anneal>().to *= factor;
  run.record("rollback", cause);
  return true;
}

bool Rollback::is_futile(const RateState& run, std::int64_t onset) const {
  const Effect& effect = run.effect<Rollback>();
  return effect.is_repeat(onset) && effect.streak.count >= std::max<std::int64_t>(limit_, 1);
}

bool Rollback::Effect::is_repeat(std::int64_t onset) const {
  return last_onset && is_soon_after(*last_onset, onset);
}

void Rollback::Effect::lift_cut_that_failed(RateState& run, std::int64_t onset) {
  if (is_repeat(onset)) lift(run, streak, streak.last_factor);
}

void Rollback::Effect::allow_rises(RateState& run, const Cause& cause) {
  lift(run, streak, streak.factor);
  const Streak undone = std::exchange(streak, {});
  count -= std::min(count, undone.count);  // They leave the limit for weights that are not finite.
  rising_metrics.emplace_back(cause.metric);
  run.record("shift", cause);
  run.notify(excerpt(quoted_text(cause.metric), 120) + " has got worse again after each of " +
             std::to_string(undone.count) + " rollbacks, so that is taken to be how this run " +
             "behaves. From step " + std::to_string(run.step()) + " it goes on without their " +
             "cuts, and goes back only if it is not finite");
}

bool Rollback::Effect::allows_rises_of(std::string_view metric) const {
  return std::find(rising_metrics.begin(), rising_metrics.end(), metric) != rising_metrics.end();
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
  if (archive.loading() && !archive.has("streak")) return;  // Format version 4 added these.
  archive.field("streak", streak);
  archive.field("rising_metrics", rising_metrics);
}

void Rollback::Streak::store(Archive& archive) {
  archive.count("count", count);
  archive.within("factor", factor, 0, 1);
  archive.within("last_factor", last_factor, 0, 1);
  archive.within("floor", floor, 0, kLargest);
  archive.within("anneal_to", anneal_to, 0, kLargest);
}

}  // namespace paceline
