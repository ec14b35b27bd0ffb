// What a PeakSearch offers its controller: the schedule, the end of the run, and the stored state.
// peak_search_climb.cpp has the climbs, and peak_search_limits.cpp has their limits.
#include "paceline/search/peak_search.hpp"

#include <algorithm>

#include "arguments.hpp"
#include "search/shared.hpp"

namespace paceline {
namespace {

// The climb starts at least this many times below the ceiling.
constexpr double kRoomBelowCeiling = 100;

// The number of decades from kFirstRate to kHighestRateWithoutLosses.
constexpr double kDecadesWithoutLosses = 2;

// A plateau ends the hold only once the run has lasted this many times as long as the search did.
constexpr std::int64_t kSearchLengthsBeforePlateau = 3;

// The phases as they are stored, in the order of Phase.
constexpr std::string_view kPhaseNames[] = {"fast_climb", "slow_climb", "hold", "cooldown",
                                            "stopped"};

void store_phase(Archive& archive, PeakSearch::Phase& phase) {
  std::string name(kPhaseNames[static_cast<std::size_t>(phase)]);
  archive.field("phase", name);
  const auto found = std::find(std::begin(kPhaseNames), std::end(kPhaseNames), name);
  archive.require(found != std::end(kPhaseNames), "phase", "be a phase of the search");
  phase = static_cast<PeakSearch::Phase>(found - std::begin(kPhaseNames));
}

// A factor that is 1 until the step `start`, and falls in a line to 0 at the step `end`.
Schedule linear_decay(double start, double end) { return piecewise({{start, 1}, {end, 0}}); }

}  // namespace

PeakSearch::PeakSearch(std::optional<std::int64_t> steps, std::optional<double> ceiling) {
  if (steps) steps_ = checked_count("auto: steps", *steps, 1);
  if (ceiling) ceiling_ = checked_positive("auto: ceiling", *ceiling);
  const double first_rate =
      std::clamp(highest_rate() / kRoomBelowCeiling, RatePath::kLowestRate, kFirstRate);
  path_.add(0, first_rate);
  // With no length, the unit of the step is unknown until losses arrive, so no climb is planned.
  if (!steps_) return;
  path_.add(kDecadesWithoutLosses * pacing().first_decade_length(),
            first_rate * (kHighestRateWithoutLosses / kFirstRate));
}

Schedule PeakSearch::schedule() const {
  const Schedule rates = ceiling_ ? minimum(path_.schedule(), *ceiling_) : path_.schedule();
  if (steps_) return rates * linear_decay(kDecayStart * as_double(*steps_), as_double(*steps_));
  if (phase_ != Phase::cooldown) return rates;
  return rates * linear_decay(as_double(cooldown_start_), as_double(*end()));
}

std::optional<std::int64_t> PeakSearch::end() const {
  if (phase_ == Phase::stopped) return search_end_;
  if (steps_ || phase_ != Phase::cooldown) return std::nullopt;
  // The cooldown takes half as many steps as the run took before it, and at least one.
  const std::int64_t cooldown_length = cooldown_start_ / 2 + 1;
  return std::min(cooldown_start_ + cooldown_length, kMaxCount);
}

PeakSearch::Outcome PeakSearch::observe(const Observation& seen, std::int64_t now,
                                        const Fallback& fallback) {
  fallback_ = fallback;
  if (is_searching()) return take_loss(seen, now);
  if (phase_ == Phase::hold && !steps_) return await_plateau(seen, now);
  return {};
}

PeakSearch::Outcome PeakSearch::forget(std::int64_t now) {
  plateau_.restart();
  if (!is_searching() || is_out_of_time(now)) return {};

  // The rollback decides whether to lower the rate, so a retreat from non-finite losses is undone.
  path_.cut_at(as_double(now));
  path_.add(as_double(now), std::max(path_.last_rate(), last_finite_rate()));

  // Until the loss has fallen, the early blocks still describe the weights. They are kept, so that
  // a fall is measured from their level.
  const bool has_fallen = phase_ == Phase::slow_climb;
  range_test_.keep_first(has_fallen ? 0 : range_test_.blocks().size() / 2);
  fall_.forget_fall();
  non_finite_in_a_row_ = 0;
  return climb_on(now, speed_of_phase());
}

PeakSearch::Outcome PeakSearch::await_plateau(const Observation& seen, std::int64_t now) {
  if (seen.step < search_end_) return {};  // It is a late loss from the climb.
  if (!plateau_.feed(seen).fired) return {};
  // The level losses at the end of the climb look like a plateau, until a long hold follows them.
  if (seen.step / kSearchLengthsBeforePlateau < search_end_) return {};
  phase_ = Phase::cooldown;
  cooldown_start_ = now;
  return replanned();
}

void PeakSearch::store(Archive& archive) {
  std::optional<std::int64_t> stored_steps = steps_;
  archive.count("steps", stored_steps);
  store_phase(archive, phase_);
  archive.field("arrivals", arrivals_);
  archive.field("path", path_);
  archive.field("range_test", range_test_);
  archive.field("fall", fall_);
  archive.count("block_from", block_start_);
  archive.count("fresh_from", stepped_back_at_);
  archive.count("non_finite", non_finite_in_a_row_, kNonFiniteInARow - 1);
  archive.field("has_retreated", has_retreated_);
  archive.field("told_of_lag", has_warned_of_lag_);
  archive.field("was_too_short", was_too_short_);
  archive.count("settled_at", search_end_);
  archive.count("cooling_from", cooldown_start_);
  archive.field("plateau", plateau_);
  if (stored_steps == steps_) return;

  // The state was saved by a run of another length. The new length decides when the rate decays.
  if (phase_ == Phase::cooldown) phase_ = Phase::hold;
  // A search that found nothing begins again under the new length.
  if (was_too_short_ || phase_ == Phase::stopped) *this = PeakSearch(steps_, ceiling_);
}

}  // namespace paceline
