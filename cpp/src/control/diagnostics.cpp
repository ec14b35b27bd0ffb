#include "paceline/control/diagnostics.hpp"

#include "arguments.hpp"
#include "schedule/node.hpp"

namespace paceline {
namespace {

constexpr std::int64_t kMissingLosses = 10;
constexpr std::int64_t kSkips = 25;  // A scaler that starts at 2^16 is down to 1 after 16.
constexpr double kClearlyPositive = 1e-3;
constexpr std::int64_t kLongestWarmup = 20'000;

bool rises_within(const Schedule& schedule, double start, double span) {
  const double stride = std::ceil(span / 256);
  for (double step = start; step + stride < start + span; step += stride) {
    if (is_rise(schedule.node().at(step), schedule.node().at(step + stride))) return true;
  }
  return false;
}

// Whether `span` steps with no rise come soon, or after a climb that is large enough for a warm-up.
bool has_calm_ahead(const RateState& run, double span, double highest_so_far) {
  const auto now = static_cast<double>(run.step());
  const bool is_warming = run.highest_ahead() > 1.05 * highest_so_far;
  for (double ahead = span / 4; ahead < (is_warming ? 0x1p52 : 64 * span); ahead *= 1.3) {
    if (!rises_within(run.schedule(), now + std::floor(ahead), span)) return true;
  }
  return false;
}

}  // namespace

Diagnostics::Diagnostics(const std::vector<Rule>& rules) : waits_(rules.size()) {
  for (const Rule& rule : rules) {
    awaits_loss_ |= rule.watches_loss() && rule.detector().requires_losses();
    guards_skips_ |= rule.watches_loss() && rule.detector().sees_skipped_updates() &&
                     rule.action() && !rule.changes_rate();
  }
}

void Diagnostics::warn_of_zero(RateState& run) {
  if (run.pinned() == 0.0 || std::exchange(warned_of_zero_, true)) return;
  const char* const advice =
      run.stopped()             ? "The plan has stopped: end the loop when `stopped` is true"
      : run.highest_ahead() > 0 ? "The plan rises only later: are its steps in the right unit?"
                                : "The plan is finished: end the run, or give it a longer plan";
  run.notify(std::to_string(kUpdatesAtZero) + " updates in a row had a learning rate of 0, up to " +
             "step " + std::to_string(run.step()) + ". " + advice);
}

// A loss that has sunk to 0 by degrees, or that wanders round 0 as a policy gradient's, is sound.
void Diagnostics::warn_of_zero_loss(RateState& run) {
  if (!(last_nonzero_loss_ >= kClearlyPositive) || std::exchange(warned_of_zero_loss_, true))
    return;
  run.notify("The loss has been exactly 0 for " + std::to_string(kZeroLosses) +
             " updates in a row, up to step " + std::to_string(run.step()) +
             ". Unless the model has fitted all its data, it is learning nothing: are all the " +
             "labels masked, or is a NaN being replaced by 0?");
}

void Diagnostics::dropping(RateState& run, std::int64_t in_a_row) {
  if (in_a_row != kSkips || guards_skips_ || std::exchange(warned_of_skips_, true)) return;
  run.notify(std::to_string(kSkips) + " updates in a row were dropped, up to step " +
             std::to_string(run.step()) + ", since their gradients were not finite. " +
             "Rule(Divergence(), Rollback()) would rescue such a run, and Stop() would end it");
}

void Diagnostics::skipping(RateState& run) {
  if (++skipped_in_a_row_ == kSkips) warn_of_skips(run);
}

void Diagnostics::skipped_late(RateState& run, std::int64_t index) {
  if (std::exchange(late_skips_at_, index) != index) late_skips_in_a_row_ = 0;
  if (++late_skips_in_a_row_ == kSkips) warn_of_skips(run);
}

void Diagnostics::warn_of_skips(RateState& run) {
  if (guards_skips_ || std::exchange(warned_of_skips_, true)) return;
  run.notify("The gradient scaler has skipped " + std::to_string(kSkips) +
             " updates in a row, so the run is stuck at step " + std::to_string(run.step()) +
             ". Is the loss NaN? Rule(NonFinite(100), Stop()) would end such a run");
}

void Diagnostics::loss_is_missing(RateState& run) {
  if (!awaits_loss_ || ++missing_ != kMissingLosses) return;
  run.notify("rules watch the loss, but " + std::to_string(kMissingLosses) +
             " steps gave none. Call step(loss) or advance(loss), return the loss from the "
             "training step, or give those rules the metric= that they should watch");
}

void Diagnostics::restarting(const Rule& rule, std::size_t index) {
  Wait& wait = waits_[index];
  if (wait.has_warned || rule.detector().values_needed() == 0) return;
  wait.is_open = true;
  wait.since_rise = 0;
}

void Diagnostics::count_value(RateState& run, const Rule& rule, Wait& wait, std::int64_t step) {
  const std::int64_t needed = rule.detector().values_needed();
  if (++wait.since_rise >= needed) return void(wait = {});
  if (wait.values++ == 0) wait.first_step = step;
  wait.highest_rate = std::max(wait.highest_rate, run.scheduled());
  if (wait.values < std::max(needed, wait.next_check)) return;
  wait.next_check = 2 * wait.values;
  const double span = static_cast<double>(step - wait.first_step) /
                      static_cast<double>(wait.values - 1) * static_cast<double>(needed);
  const bool is_too_long = wait.values >= std::max(kLongestWarmup, 20 * needed);
  if (!is_too_long && (!(span >= 1) || has_calm_ahead(run, span, wait.highest_rate))) return;
  wait = {};
  wait.has_warned = true;
  run.notify(excerpt(rule.text(), 200) + " cannot fire: it starts afresh whenever the rate " +
             "rises, and needs " + std::to_string(needed) +
             " values with no rise between them. Use a shorter window or longer cycles");
}

}  // namespace paceline
