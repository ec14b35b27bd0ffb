// The two climbs of a PeakSearch: what each loss leads to, how the next rates are planned, and how
// the search ends.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>

#include "paceline/search/peak_search.hpp"
#include "search/shared.hpp"

namespace paceline {
namespace {

// The evidence of a fall in the fast climb, in standard errors. A possible fall slows the climb for
// the next block, and a certain one begins the slow climb.
constexpr double kPossibleFall = 2;
constexpr double kCertainFall = 5;

// Rates above the one with the lowest loss do lasting harm. So when the slow climb's fall drops
// below kClearFall standard errors, that climb slows further, by up to kMostSlowdown times.
constexpr double kClearFall = 4;
constexpr double kMostSlowdown = 4;

// The peak is this many times the knee, the lowest rate at which the loss was nearly at its best.
constexpr double kPeakOverKnee = 1.1;

// If the log loss has risen from its best, the peak is multiplied by exp(-kReboundWeight * rise),
// but by no less than kLowestReboundFactor.
constexpr double kReboundWeight = 2;
constexpr double kLowestReboundFactor = 0.5;

// The slow climb starts this many times below the rate at which the fall was seen.
constexpr double kSlowClimbDivisor = 2;
// The first retreat from non-finite losses divides the rate by this.
constexpr double kRetreatDivisor = 4;
// The peak is at least this many times below a rate at which the loss blew up.
constexpr double kBlowUpDivisor = 3;

// A block's length counts one spacing for its last loss, and half of one so that it is rounded to
// the nearest loss.
constexpr double kSpacingsAfterLastLoss = 1.5;

constexpr const char* kNoFall = "the loss did not fall at any rate tried";

// A rate to two significant digits, for a message.
std::string rate_text(double rate) {
  char rounded[32];
  std::snprintf(rounded, sizeof rounded, "%.2g", rate);
  return rounded;
}

}  // namespace

PeakSearch::Outcome PeakSearch::take_loss(const Observation& seen, std::int64_t now) {
  arrivals_.add(seen.step, now);
  // This is asked only at the start. If the losses stall later, what they have shown still counts.
  const bool is_at_start = arrivals_.count() <= RangeTest::kLeastValues;
  if (is_at_start && pacing().is_run_too_short()) return end_too_short(now);
  if (is_out_of_time(now)) return end_out_of_time(now);

  if (seen.step < stepped_back_at_ || !(seen.rate > 0)) return {};
  if (!std::isfinite(seen.value)) return take_non_finite_loss(seen.rate, now);
  return take_finite_loss(seen, now);
}

PeakSearch::Outcome PeakSearch::take_non_finite_loss(double rate, std::int64_t now) {
  // Before the first block of finite losses, the rate is too small to be the cause.
  if (phase_ == Phase::fast_climb && range_test_.blocks().empty()) return {};
  ++non_finite_in_a_row_;
  if (non_finite_in_a_row_ < kNonFiniteInARow) return {};
  non_finite_in_a_row_ = 0;

  // Bad data may be the cause, so the climb gets a second try from a lower rate.
  if (!has_retreated_) {
    has_retreated_ = true;
    step_back(now, rate / kRetreatDivisor);
    return climb_on(now, speed_of_phase());
  }

  // This is the rate that first failed, and not the lower one of the retreat.
  const double failed_rate = std::max(rate, last_finite_rate());
  const std::string reason = "the loss turned non-finite at a rate of " + rate_text(failed_rate);
  if (phase_ == Phase::fast_climb) return give_up(now, reason);
  double peak = failed_rate / kBlowUpDivisor;
  if (!range_test_.blocks().empty()) peak = std::min(range_test_.knee(), peak);
  return accept_peak(now, peak,
                     "auto: " + reason + ", so the peak is " + rate_text(peak) +
                         ". If the weights are lost, start again with a ceiling of that");
}

PeakSearch::Outcome PeakSearch::take_finite_loss(const Observation& seen, std::int64_t now) {
  non_finite_in_a_row_ = 0;
  // Plateau is slow to fire unless it has seen the fall before the plateau. That fall may end
  // during the slow climb, so it is given those losses too.
  if (!steps_ && phase_ == Phase::slow_climb) plateau_.update(seen.value);
  fall_.add_loss(seen.value);

  if (range_test_.open_values() == 0) block_start_ = seen.step;
  range_test_.add(seen.rate, seen.value);
  if (range_test_.open_values() < RangeTest::kLeastValues) return {};
  const double length =
      as_double(seen.step - block_start_) + kSpacingsAfterLastLoss * arrivals_.spacing();
  if (length < pacing().block_length()) return {};
  range_test_.close_block();

  Outcome outcome = phase_ == Phase::slow_climb ? judge_slow_climb(seen.rate, now)
                                                : judge_fast_climb(seen.rate, now);
  if (pacing().is_lag_costly() && !has_warned_of_lag_ && outcome.notice.empty()) {
    has_warned_of_lag_ = true;
    outcome.notice = "auto: losses come " + std::to_string(arrivals_.lag()) +
                     " steps late, so the search will take much of this short run. A smaller "
                     "sync_every would shorten it";
  }
  return outcome;
}

PeakSearch::Outcome PeakSearch::judge_fast_climb(double rate, std::int64_t now) {
  const RangeTest::Fall fall = range_test_.fall();
  if (fall.evidence > kCertainFall) {
    phase_ = Phase::slow_climb;
    fall_.begin(fall.from, fall.to);
    range_test_ = {};
    // By the time a fast climb shows a fall, the rate has risen further, so the slow climb starts
    // lower. A climb that late losses have slowed has not overshot so, and has no time to spare.
    if (!pacing().is_lag_costly()) {
      step_back(now, std::min(rate, path_.rate_at(as_double(now))) / kSlowClimbDivisor);
    }
    return climb_on(now, Speed::slow);
  }

  // If the weights cannot be restored, the first clear rise of the loss ends the search.
  const bool risks_harm = !fallback_.can_restore && rate > kSafeRate;
  if (range_test_.has_blown_up() || (risks_harm && range_test_.has_risen())) {
    return give_up(now, "the loss never fell, and rose at a rate of " + rate_text(rate));
  }

  const bool has_tried_all_rates =
      rate > kNearLimit * kHighestRateWithoutFall || has_waited_at_harmless_rate();
  if (has_tried_all_rates && fall.evidence < kPossibleFall) return give_up(now, kNoFall);
  return climb_on(now, fall.evidence >= kPossibleFall ? Speed::slow : Speed::fast);
}

PeakSearch::Outcome PeakSearch::judge_slow_climb(double rate, std::int64_t now) {
  fall_.add_block(range_test_.blocks().back().mean);
  if (range_test_.has_blown_up()) {
    return accept_peak(now, std::min(range_test_.knee(), rate / kBlowUpDivisor));
  }
  if (range_test_.has_levelled()) {
    // A sharp rise of the loss means that the rate is nearly unstable. A long hold would diverge.
    const double rebound_factor =
        std::max(std::exp(-kReboundWeight * range_test_.rebound()), kLowestReboundFactor);
    return accept_peak(now, rebound_factor * kPeakOverKnee * range_test_.knee());
  }
  if (rate > kNearLimit * highest_rate()) return accept_peak(now, highest_rate());
  if (has_waited_at_harmless_rate()) return give_up(now, kNoFall);
  return climb_on(now, Speed::slow);
}

// Replaces the plan from `now` on with a climb that ends at the lookahead, or at a limit.
PeakSearch::Outcome PeakSearch::climb_on(std::int64_t now, Speed speed) {
  path_.cut_at(as_double(now));
  if (path_.last_rate() > harmless_rate()) path_.add(as_double(now), harmless_rate());

  const double rate = path_.last_rate();
  const double limit = std::min(highest_rate(), harmless_rate());
  const double steps_per_decade = decade_length(speed) * slowdown();
  const double decades =
      std::clamp(std::log10(limit / rate), 0.0, pacing().lookahead() / steps_per_decade);
  path_.add(as_double(now) + decades * steps_per_decade, rate * std::pow(10.0, decades));
  return replanned();
}

void PeakSearch::step_back(std::int64_t now, double rate) {
  path_.cut_at(as_double(now));
  path_.add(as_double(now), std::min(rate, path_.last_rate()));
  stepped_back_at_ = now;
}

double PeakSearch::decade_length(Speed speed) const {
  // Noise slows the climb only at rates that are high enough to move the loss.
  const bool is_rate_tiny = path_.last_rate() < kHighestRateWithoutLosses;
  const double losses_for_noise = is_rate_tiny ? 0 : range_test_.values_to_see_fall();
  if (speed == Speed::fast) return pacing().fast_decade_length(losses_for_noise);
  return pacing().slow_decade_length(losses_for_noise);
}

double PeakSearch::slowdown() const {
  if (phase_ != Phase::slow_climb) return 1;
  const double clarity = range_test_.clarity_of_fall().value_or(kClearFall);
  return kClearFall / std::clamp(clarity, kClearFall / kMostSlowdown, kClearFall);
}

PeakSearch::Outcome PeakSearch::end_too_short(std::int64_t now) {
  was_too_short_ = true;
  const double rate = hold_at(now, kSafeRate, pacing().warmup_length());
  Outcome outcome = replanned();
  outcome.notice =
      "auto: the run is too short to search: that takes 200 losses, and ten times as many steps as "
      "they are late. It will use a cautious rate of " +
      rate_text(rate) + ", which may be far from the best";
  return outcome;
}

PeakSearch::Outcome PeakSearch::end_out_of_time(std::int64_t now) {
  if (phase_ == Phase::fast_climb) return give_up(now, kNoFall);
  // A climb that has slowed down is already close to the lowest loss, so its knee is a fair peak.
  if (slowdown() > 1) return accept_peak(now, range_test_.knee());
  const double rate = path_.rate_at(as_double(now));
  return accept_peak(
      now, rate,
      "auto: the search ran out of time with the loss still falling, so a rate above " +
          rate_text(rate) + " may do better");
}

PeakSearch::Outcome PeakSearch::accept_peak(std::int64_t now, double peak, std::string notice) {
  if (!fall_.is_real()) return give_up(now, "the loss did not fall for good at any rate tried");
  Outcome outcome = replanned();
  outcome.peak = hold_at(now, peak, pacing().warmup_length());
  outcome.notice = std::move(notice);
  return outcome;
}

PeakSearch::Outcome PeakSearch::give_up(std::int64_t now, const std::string& reason) {
  Outcome outcome = replanned();
  outcome.restores = fallback_.can_restore;
  outcome.stops = !fallback_.own_rate;
  outcome.notice = "auto: " + reason + ". ";
  if (outcome.restores) outcome.notice += "The weights go back to those that the run began with. ";

  // If the run must stop, the rate becomes tiny, so a loop that ignores the stop does no harm.
  const double rate = hold_at(now, fallback_.own_rate.value_or(kFirstRate), 0);
  if (!outcome.stops) {
    outcome.notice += "The run goes on at the optimizer's own rate, " + rate_text(rate);
    return outcome;
  }
  phase_ = Phase::stopped;
  outcome.notice +=
      "The run stops, since there is no rate to go on at. Use a schedule in place of auto";
  if (!outcome.restores && !ceiling_) {
    outcome.notice += ", or give auto a ceiling up to which it may search";
  }
  return outcome;
}

double PeakSearch::hold_at(std::int64_t now, double rate, double warmup) {
  rate = std::min(rate, ceiling_.value_or(RatePath::kHighestRate));
  path_.cut_at(as_double(now));
  const double ramp_length = rate > path_.last_rate() ? warmup : 0;
  path_.add(as_double(now) + ramp_length, rate);
  phase_ = Phase::hold;
  search_end_ = now;
  range_test_ = {};
  return rate;
}

}  // namespace paceline
