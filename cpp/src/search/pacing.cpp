#include "paceline/search/pacing.hpp"

#include <algorithm>
#include <cmath>

#include "paceline/search/range_test.hpp"
#include "search/shared.hpp"

namespace paceline {
namespace {

// The horizon is the run's length, if the run has at most this many losses. For a longer run it is
// the geometric mean of the two lengths, so that the search takes a smaller share of the run.
constexpr double kLossesInShortRun = 3000;

// As shares of the horizon: a block, a decade of the slow climb, and the warm-up to a peak.
constexpr double kBlockShare = 0.004;
constexpr double kSlowDecadeShare = 0.12;
constexpr double kWarmupShare = 0.05;

// A decade of the slow climb takes at most this share of the run, unless a fast one takes more.
constexpr double kLongestSlowDecadeShare = 0.2;

// A decade takes at least this many blocks.
constexpr double kBlocksInFastDecade = 3;
constexpr double kBlocksInSlowDecade = 20;

// A decade takes at least this many times the lag. The loss starts to move less than a decade below
// the rates that do harm, so a decade must take longer than the losses take to arrive.
constexpr double kLagsInFastDecade = 1.25;
constexpr double kLagsInSlowDecade = 2;

// Noise lengthens a decade of the fast climb to at most this many losses.
constexpr double kMostLossesForNoise = 32;

// A climb is planned this many blocks ahead, beyond the lag.
constexpr double kBlocksOfLookahead = 2;

// As shares of the run: a lag that draws a warning, and a lag that rules out a search.
constexpr double kCostlyLagShare = 1.0 / 30;
constexpr double kLongestLagShare = 0.1;

// A run with fewer losses is too short for a search.
constexpr double kFewestLosses = 200;

// A host that sends its losses once a period should have at least this many periods in the run. A
// loss is up to two periods late, which is then less than a decade of the fast climb.
constexpr std::int64_t kFewestPeriods = 200;

// Keeps a count that is whole but for a rounding error from being rounded up.
constexpr double kRoundingError = 1e-6;

}  // namespace

Pacing::Pacing(std::optional<std::int64_t> run_length, const Arrivals& arrivals)
    : run_length_(run_length), spacing_(arrivals.spacing()), lag_(as_double(arrivals.lag())) {}

bool Pacing::is_run_too_short() const {
  if (!run_length_) return false;
  const double total = as_double(*run_length_);
  return total < kFewestLosses * spacing_ || lag_ > kLongestLagShare * total;
}

bool Pacing::is_lag_costly() const {
  return run_length_ && lag_ > kCostlyLagShare * as_double(*run_length_);
}

std::optional<std::int64_t> Pacing::longest_period() const {
  if (!run_length_ || as_double(*run_length_) < kFewestLosses) return std::nullopt;
  return *run_length_ / kFewestPeriods;
}

double Pacing::block_length() const {
  const double losses = std::ceil(kBlockShare * horizon() / spacing_ - kRoundingError);
  return spacing_ * std::max(losses, as_double(RangeTest::kLeastValues));
}

double Pacing::fast_decade_length(double losses_for_noise) const {
  const double length_for_noise = std::min(losses_for_noise, kMostLossesForNoise) * spacing_;
  return std::max(
      {kBlocksInFastDecade * block_length(), kLagsInFastDecade * lag_, length_for_noise});
}

double Pacing::slow_decade_length(double losses_for_noise) const {
  double length = std::max({kSlowDecadeShare * horizon(), kBlocksInSlowDecade * block_length(),
                            kLagsInSlowDecade * lag_});
  if (run_length_) length = std::min(length, kLongestSlowDecadeShare * as_double(*run_length_));
  return std::max(fast_decade_length(losses_for_noise), length);
}

double Pacing::first_decade_length() const {
  return kBlocksInFastDecade * kBlockShare * as_double(*run_length_);
}

double Pacing::lookahead() const { return kBlocksOfLookahead * block_length() + lag_; }

double Pacing::warmup_length() const { return kWarmupShare * horizon(); }

double Pacing::horizon() const {
  const double short_run = kLossesInShortRun * spacing_;
  if (!run_length_) return short_run;
  const double total = as_double(*run_length_);
  return std::min(total, std::sqrt(short_run * total));
}

}  // namespace paceline
