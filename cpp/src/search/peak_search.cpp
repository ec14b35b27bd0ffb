#include "paceline/search/peak_search.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "arguments.hpp"

namespace paceline {
namespace {

constexpr double kFirstRate = 1e-7;
constexpr double kBlindRate = 1e-5;    // The most before any loss has come.
constexpr double kHighestIfFlat = 10;  // The most while the loss has not moved.
constexpr double kHighest = 1000;
constexpr double kSafeRate = 1e-4;  // Few models blow up at it, under any optimizer.
constexpr double kLeastRate = 1e-300;

// Where the weights cannot be restored and the optimizer's rate is unknown, a loss that has not
// fallen is tried up to kSafeRate. If its deviation is under kSteady of its size, so that harm
// shows as soon as progress would, it is tried up to kHighestIfSteady, at which even plain SGD
// learns.
constexpr double kSteady = 0.5, kHighestIfSteady = 0.1;
constexpr std::size_t kBlocksAtLimit = 20;  // How long it waits there for a fall.

// The search is paced by a horizon. That is the run's length, up to this many losses. For a longer
// run it is the geometric mean of the two, so that the search takes a smaller share.
constexpr double kFullPace = 3000;

// As shares of the horizon: a block, and a decade of the climb once the loss has moved.
constexpr double kBlock = 0.004;
constexpr double kSlowDecade = 0.12;
constexpr double kSlowestDecade = 0.2;
constexpr double kBlocksInFastDecade = 3, kBlocksInSlowDecade = 20;  // At least.
constexpr double kMostForNoise = 32;  // The losses in a fast decade that noise may ask for.

// A loss starts to move less than a decade below rates that do harm, so a decade must take longer
// than the losses take to come.
constexpr double kLagsInFastDecade = 1.25, kLagsInSlowDecade = 2;

// In standard errors: a fall that slows the next block of the fast climb, and one that ends it.
constexpr double kHint = 2, kSure = 5;

// Rates past the bottom do lasting harm. So the slow climb slows further, by up to kMostCaution
// times, as the fall drops below so many standard errors.
constexpr double kPlainFall = 4, kMostCaution = 4;

constexpr double kAboveKnee = 1.1;
constexpr double kWarmup = 0.05;  // Of the horizon, up to a peak that is above the rate in use.
constexpr std::int64_t kLeastSearches = 3;    // The shortest wait for a plateau, in searches.
constexpr std::int64_t kNonFiniteInARow = 3;  // Fewer are odd batches.

// As shares of the run. The peak is found once: a later climb ends worse than holding it, and
// runs that want a higher rate and runs that want a lower one answer a dip alike.
constexpr double kHoldUntil = 0.6;  // A search must end by then too.
constexpr double kCostlyLag = 1.0 / 30, kLongestLag = 0.1;
constexpr double kLeastLosses = 200;

// A loss is up to two periods late, which with so many in the run is less than a fast decade.
constexpr std::int64_t kLeastPeriods = 200;

constexpr std::size_t kMaxCorners = 8 * RangeTest::kMaxBlocks;

constexpr const char* kNoFall = "the loss did not fall at any rate tried";

// As stored, in the order of Phase.
constexpr std::string_view kPhaseNames[] = {"fast_climb", "slow_climb", "hold", "cooldown",
                                            "stopped"};

double real(std::int64_t count) { return static_cast<double>(count); }

std::string rate_text(double rate) {
  char rounded[32];
  std::snprintf(rounded, sizeof rounded, "%.2g", rate);
  return rounded;
}

}  // namespace

PeakSearch::PeakSearch(std::optional<std::int64_t> steps, std::optional<double> ceiling) {
  if (steps) steps_ = checked_count("auto: steps", *steps, 1);
  if (ceiling) ceiling_ = checked_positive("auto: ceiling", *ceiling);
  const double first = std::clamp(highest_rate() / 100, kLeastRate, kFirstRate);
  path_.add(0, first);
  if (!steps_) return;  // Nothing tells the unit of the step until losses come.
  const double decade = kBlocksInFastDecade * kBlock * real(*steps_);
  path_.add(2 * decade, first * (kBlindRate / kFirstRate));
}

Schedule PeakSearch::schedule() const {
  const Schedule rates = ceiling_ ? minimum(path_.schedule(), *ceiling_) : path_.schedule();
  if (steps_) {
    return rates * piecewise({{kHoldUntil * real(*steps_), 1}, {real(*steps_), 0}});
  }
  if (phase_ != Phase::cooldown) return rates;
  return rates * piecewise({{real(cooling_from_), 1}, {real(*end()), 0}});
}

std::optional<std::int64_t> PeakSearch::end() const {
  if (phase_ == Phase::stopped) return settled_at_;
  if (steps_ || phase_ != Phase::cooldown) return std::nullopt;
  return std::min(cooling_from_ + cooling_from_ / 2 + 1, kMaxCount);
}

std::optional<std::int64_t> PeakSearch::longest_period() const {
  if (!steps_ || real(*steps_) < kLeastLosses) return std::nullopt;
  return *steps_ / kLeastPeriods;
}

PeakSearch::Outcome PeakSearch::observe(const Observation& seen, std::int64_t now,
                                        const Fallback& fallback) {
  fallback_ = fallback;
  if (is_searching()) return search(seen, now);
  return phase_ == Phase::hold && !steps_ ? await_plateau(seen, now) : Outcome{};
}

PeakSearch::Outcome PeakSearch::forget(std::int64_t now) {
  plateau_.restart();
  if (!is_searching() || is_out_of_time(now)) return {};
  // The rollback decides whether to lower the rate, so a retreat from non-finite losses is undone.
  path_.cut_at(real(now));
  path_.add(real(now), std::max(path_.rates.back(), last_sound_rate()));
  // Before any fall, the early blocks still describe the weights, and a fall must get below them.
  const bool is_slow = phase_ == Phase::slow_climb;
  range_test_.keep_first(is_slow ? 0 : range_test_.blocks().size() / 2);
  fall_.forget_fall();
  non_finite_ = 0;
  return climb_on(now, is_slow);
}

bool PeakSearch::is_too_short() const {
  if (!steps_) return false;
  const double total = real(*steps_);
  return total < kLeastLosses * arrivals_.stride() || real(arrivals_.lag) > kLongestLag * total;
}

bool PeakSearch::is_lag_costly() const {
  return steps_ && real(arrivals_.lag) > kCostlyLag * real(*steps_);
}

double PeakSearch::horizon() const {
  const double full = kFullPace * arrivals_.stride();
  return steps_ ? std::min(real(*steps_), std::sqrt(full * real(*steps_))) : full;
}

double PeakSearch::block_length() const {
  const double stride = arrivals_.stride();
  return stride *
         std::max(std::ceil(kBlock * horizon() / stride - 1e-6), real(RangeTest::kLeastValues));
}

double PeakSearch::decade_length(bool is_slow) const {
  const double block = block_length(), lag = real(arrivals_.lag);
  // Noise slows the climb only among rates that may matter.
  const double values = path_.rates.back() < kBlindRate ? 0 : range_test_.values_to_see_fall();
  const double fast = std::max({kBlocksInFastDecade * block, kLagsInFastDecade * lag,
                                std::min(values, kMostForNoise) * arrivals_.stride()});
  if (!is_slow) return fast;
  const double wanted =
      std::max({kSlowDecade * horizon(), kBlocksInSlowDecade * block, kLagsInSlowDecade * lag});
  return std::max(fast, steps_ ? std::min(wanted, kSlowestDecade * real(*steps_)) : wanted);
}

double PeakSearch::caution() const {
  if (phase_ != Phase::slow_climb) return 1;
  const std::optional<double> clarity = range_test_.clarity_of_fall();
  return kPlainFall /
         std::clamp(clarity.value_or(kPlainFall), kPlainFall / kMostCaution, kPlainFall);
}

double PeakSearch::highest_rate() const {
  const double most = phase_ == Phase::slow_climb ? kHighest : kHighestIfFlat;
  return std::clamp(ceiling_.value_or(most), kLeastRate, most);
}

// The most that it may try. Harm that cannot be undone is risked only once the loss really falls.
double PeakSearch::harmless_rate() const {
  const bool has_fallen = phase_ == Phase::slow_climb && fall_.is_real();
  if (fallback_.can_restore || has_fallen || ceiling_) return kHighest;
  if (fallback_.own_rate) return *fallback_.own_rate;
  return range_test_.relative_noise() < kSteady ? kHighestIfSteady : kSafeRate;
}

bool PeakSearch::has_waited_at_harmless_rate() const {
  const std::vector<RangeTest::Block>& blocks = range_test_.blocks();
  return blocks.size() >= kBlocksAtLimit &&
         blocks[blocks.size() - kBlocksAtLimit].place > std::log10(0.99 * harmless_rate());
}

double PeakSearch::last_sound_rate() const {
  return range_test_.blocks().empty() ? 0 : std::pow(10.0, range_test_.blocks().back().place);
}

bool PeakSearch::is_out_of_time(std::int64_t now) const {
  return range_test_.blocks().size() == RangeTest::kMaxBlocks ||
         path_.steps.size() + 8 > kMaxCorners ||
         (steps_ && real(now) >= kHoldUntil * real(*steps_));
}

PeakSearch::Outcome PeakSearch::search(const Observation& seen, std::int64_t now) {
  arrivals_.add(seen.step, now);
  // Only at the start: a later stall in the losses is no reason to drop what they have shown.
  if (arrivals_.count <= RangeTest::kLeastValues && is_too_short()) {
    was_too_short_ = true;
    const double rate = hold_at(now, kSafeRate, kWarmup * horizon());
    return {true,
            {},
            "auto: the run is too short to search: that takes 200 losses, and ten times as many "
            "steps as they are late. It will use a cautious rate of " +
                rate_text(rate) + ", which may be far from the best"};
  }
  if (is_out_of_time(now)) {
    if (phase_ == Phase::fast_climb) return give_up(now, kNoFall);
    if (caution() > 1) return accept_peak(now, range_test_.knee());  // The bottom is near.
    const double best = path_.at(real(now));
    return accept_peak(
        now, best,
        "auto: the search ran out of time with the loss still falling, so a rate above " +
            rate_text(best) + " may do better");
  }
  if (seen.step < fresh_from_ || !(seen.rate > 0)) return {};
  if (!std::isfinite(seen.value)) return take_non_finite(seen.rate, now);
  non_finite_ = 0;
  // A plateau is slow to show unless the fall before it was seen, and that may end in the climb.
  if (!steps_ && phase_ == Phase::slow_climb) plateau_.update(seen.value);
  fall_.add_loss(seen.value);

  if (range_test_.open_values() == 0) block_from_ = seen.step;
  range_test_.add(seen.rate, seen.value);
  const double length = real(seen.step - block_from_) + 1.5 * arrivals_.stride();
  if (range_test_.open_values() < RangeTest::kLeastValues || length < block_length()) return {};
  range_test_.close_block();

  Outcome outcome =
      phase_ == Phase::slow_climb ? climb_slowly(seen.rate, now) : climb_fast(seen.rate, now);
  if (is_lag_costly() && !told_of_lag_ && outcome.notice.empty()) {
    told_of_lag_ = true;
    outcome.notice = "auto: losses come " + std::to_string(arrivals_.lag) +
                     " steps late, so the search will take much of this short run. A smaller "
                     "sync_every would shorten it";
  }
  return outcome;
}

PeakSearch::Outcome PeakSearch::take_non_finite(double rate, std::int64_t now) {
  const bool is_slow = phase_ == Phase::slow_climb;
  // With no finite losses to go by, the rate is too small to be the cause.
  if ((!is_slow && range_test_.blocks().empty()) || ++non_finite_ < kNonFiniteInARow) return {};
  non_finite_ = 0;
  if (!has_retreated_) {  // Bad data may be the cause, so the climb gets a second try.
    has_retreated_ = true;
    step_back(now, rate / 4);
    return climb_on(now, is_slow);
  }
  rate = std::max(rate, last_sound_rate());  // The rate that first failed, not the retreat's.
  const std::string reason = "the loss turned non-finite at a rate of " + rate_text(rate);
  if (!is_slow) return give_up(now, reason);
  const double peak =
      range_test_.blocks().empty() ? rate / 3 : std::min(range_test_.knee(), rate / 3);
  return accept_peak(now, peak,
                     "auto: " + reason + ", so the peak is " + rate_text(peak) +
                         ". If the weights are lost, start again with a ceiling of that");
}

PeakSearch::Outcome PeakSearch::climb_fast(double rate, std::int64_t now) {
  const auto [evidence, from, to] = range_test_.fall();
  if (evidence > kSure) {
    phase_ = Phase::slow_climb;
    fall_.begin(from, to);
    range_test_ = {};
    // A fast climb shows a fall late, so the slow one starts lower. One that late losses have
    // slowed shows it soon enough, and has no time to spare.
    if (!is_lag_costly()) step_back(now, std::min(rate, path_.at(real(now))) / 2);
    return climb_on(now, true);
  }
  // Harm that cannot be undone is stopped at its first sign.
  const bool risks_harm = !fallback_.can_restore && rate > kSafeRate;
  if (range_test_.has_blown_up() || (risks_harm && range_test_.has_risen())) {
    return give_up(now, "the loss never fell, and rose at a rate of " + rate_text(rate));
  }
  const bool has_tried_all = rate > 0.99 * kHighestIfFlat || has_waited_at_harmless_rate();
  if (has_tried_all && evidence < kHint) return give_up(now, kNoFall);
  return climb_on(now, evidence >= kHint);
}

PeakSearch::Outcome PeakSearch::climb_slowly(double rate, std::int64_t now) {
  fall_.add_block(range_test_.blocks().back().mean);
  if (range_test_.has_blown_up()) return accept_peak(now, std::min(range_test_.knee(), rate / 3));
  if (range_test_.has_levelled()) {
    // A loss that has turned up sharply is near an edge, which a long hold would go over.
    const double margin = std::max(std::exp(-2 * range_test_.rebound()), 0.5);
    return accept_peak(now, margin * kAboveKnee * range_test_.knee());
  }
  if (rate > 0.99 * highest_rate()) return accept_peak(now, highest_rate());
  if (has_waited_at_harmless_rate()) return give_up(now, kNoFall);
  return climb_on(now, true);
}

PeakSearch::Outcome PeakSearch::await_plateau(const Observation& seen, std::int64_t now) {
  if (seen.step < settled_at_ || !plateau_.feed(seen).fired) return {};
  // The bottom of the climb looks like a plateau, until enough of the hold has followed it.
  if (seen.step / kLeastSearches < settled_at_) return {};
  phase_ = Phase::cooldown;
  cooling_from_ = now;
  return {true, {}, {}};
}

PeakSearch::Outcome PeakSearch::climb_on(std::int64_t now, bool is_slow) {
  path_.cut_at(real(now));
  if (path_.rates.back() > harmless_rate()) path_.add(real(now), harmless_rate());
  const double rate = path_.rates.back(), decade = decade_length(is_slow) * caution();
  // Far enough to last until more losses come, and no further, in case none do.
  const double reach = 2 * block_length() + real(arrivals_.lag);
  const double limit = std::min(highest_rate(), harmless_rate());
  const double decades = std::clamp(std::log10(limit / rate), 0.0, reach / decade);
  path_.add(real(now) + decades * decade, rate * std::pow(10.0, decades));
  return {true, {}, {}};
}

void PeakSearch::step_back(std::int64_t now, double rate) {
  path_.cut_at(real(now));
  path_.add(real(now), std::min(rate, path_.rates.back()));
  fresh_from_ = now;
}

PeakSearch::Outcome PeakSearch::accept_peak(std::int64_t now, double peak, std::string notice) {
  if (!fall_.is_real()) return give_up(now, "the loss did not fall for good at any rate tried");
  return {true, hold_at(now, peak, kWarmup * horizon()), std::move(notice)};
}

PeakSearch::Outcome PeakSearch::give_up(std::int64_t now, const std::string& reason) {
  const auto [can_restore, own_rate] = fallback_;
  std::string notice = "auto: " + reason + ". ";
  if (can_restore) notice += "The weights go back to those that the run began with. ";
  // With no rate to go on at, a loop that ignores the stop is left at one that changes nothing.
  const double rate = hold_at(now, own_rate.value_or(kFirstRate), 0);
  if (own_rate) {
    notice += "The run goes on at the optimizer's own rate, " + rate_text(rate);
  } else {
    phase_ = Phase::stopped;
    notice += "The run stops, since there is no rate to go on at. Use a schedule in place of auto";
    if (!can_restore && !ceiling_) notice += ", or give auto a ceiling up to which it may search";
  }
  return {true, {}, std::move(notice), can_restore, !own_rate};
}

double PeakSearch::hold_at(std::int64_t now, double rate, double warmup) {
  rate = std::min(rate, ceiling_.value_or(kHighest));
  path_.cut_at(real(now));
  path_.add(real(now) + (rate > path_.rates.back() ? warmup : 0), rate);
  phase_ = Phase::hold;
  settled_at_ = now;
  range_test_ = {};
  return rate;
}

void PeakSearch::store(Archive& archive) {
  std::optional<std::int64_t> steps = steps_;
  archive.count("steps", steps);
  std::string phase(kPhaseNames[static_cast<std::size_t>(phase_)]);
  archive.field("phase", phase);
  const auto named = std::find(std::begin(kPhaseNames), std::end(kPhaseNames), phase);
  archive.require(named != std::end(kPhaseNames), "phase", "be a phase of the search");
  phase_ = static_cast<Phase>(named - std::begin(kPhaseNames));
  archive.field("arrivals", arrivals_);
  archive.field("path", path_);
  archive.field("range_test", range_test_);
  archive.field("fall", fall_);
  archive.count("block_from", block_from_);
  archive.count("fresh_from", fresh_from_);
  archive.count("non_finite", non_finite_, kNonFiniteInARow - 1);
  archive.field("has_retreated", has_retreated_);
  archive.field("told_of_lag", told_of_lag_);
  archive.field("was_too_short", was_too_short_);
  archive.count("settled_at", settled_at_);
  archive.count("cooling_from", cooling_from_);
  archive.field("plateau", plateau_);
  if (steps == steps_) return;
  if (phase_ == Phase::cooldown) phase_ = Phase::hold;
  // A search that found nothing begins again under the new length.
  if (was_too_short_ || phase_ == Phase::stopped) *this = PeakSearch(steps_, ceiling_);
}

void PeakSearch::Arrivals::add(std::int64_t step, std::int64_t now) {
  if (count == 0 || step < last) *this = {0, step, step, lag};  // The latter after a seek.
  count = std::min(count + 1, kMaxCount);
  last = step;
  lag = std::max(lag, now - step);
}

double PeakSearch::Arrivals::stride() const {
  return last > first && count > 1 ? real(last - first) / real(count - 1) : 1;
}

void PeakSearch::Arrivals::store(Archive& archive) {
  archive.count("count", count);
  archive.count("last", last);
  archive.count("first", first, last);
  archive.count("lag", lag);
}

Schedule PeakSearch::Path::schedule() const {
  std::vector<Knot> knots;
  for (std::size_t i = 0; i < steps.size(); ++i) knots.push_back({steps[i], rates[i]});
  return piecewise(std::move(knots), Shape::geometric);
}

void PeakSearch::Path::add(double step, double rate) {
  rate = std::clamp(rate, kLeastRate, kHighest);
  if (const std::size_t size = steps.size(); size > 0) {
    if (step == steps.back() && rate == rates.back()) return;
    // A corner that does not turn is dropped, and so is the middle of two jumps on one step.
    if (size > 1) {
      const double before = steps.back() - steps[size - 2], after = step - steps.back();
      const double turn =
          std::log(rates.back() / rates[size - 2]) * after - std::log(rate / rates.back()) * before;
      if (std::abs(turn) <= 1e-9 * std::min(before, after)) {
        steps.pop_back();
        rates.pop_back();
      }
    }
  }
  steps.push_back(step);
  rates.push_back(rate);
}

void PeakSearch::Path::cut_at(double step) {
  const double rate = at(step);
  while (!steps.empty() && steps.back() > step) {
    steps.pop_back();
    rates.pop_back();
  }
  add(step, rate);
}

void PeakSearch::Path::store(Archive& archive) {
  archive.finite("steps", steps, kMaxCorners);
  archive.finite("rates", rates, kMaxCorners);
  const bool is_ordered = !steps.empty() && steps[0] >= 0 && steps.back() <= 1e30 &&
                          std::is_sorted(steps.begin(), steps.end());
  archive.require(is_ordered, "steps", "be in order");
  const auto is_rate = [](double rate) { return rate >= kLeastRate && rate <= kHighest; };
  archive.require(rates.size() == steps.size() && std::all_of(rates.begin(), rates.end(), is_rate),
                  "rates", "give a positive rate for each step");
}

}  // namespace paceline
