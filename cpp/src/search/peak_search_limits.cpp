// How high the climb of a PeakSearch may go, and for how long.
#include <algorithm>
#include <cmath>
#include <vector>

#include "paceline/search/peak_search.hpp"
#include "search/shared.hpp"

namespace paceline {
namespace {

// These two matter if the weights cannot be restored and the optimizer's rate is unknown. A loss
// that has not fallen is then tried only up to kSafeRate, unless it is steady: its deviation is
// under kSteadyNoise of its size. Harm shows in a steady loss as soon as progress would, so it is
// tried up to kHighestRateIfSteady, at which even plain SGD learns.
constexpr double kSteadyNoise = 0.5;
constexpr double kHighestRateIfSteady = 0.1;

// For how many blocks the climb waits at the harmless rate for a fall, before it gives up.
constexpr std::size_t kBlocksAtLimit = 20;

}  // namespace

double PeakSearch::highest_rate() const {
  const double limit =
      phase_ == Phase::slow_climb ? RatePath::kHighestRate : kHighestRateWithoutFall;
  return std::clamp(ceiling_.value_or(limit), RatePath::kLowestRate, limit);
}

// Harm that cannot be undone is risked only once the loss has really fallen, or if the user has
// given a ceiling.
double PeakSearch::harmless_rate() const {
  const bool has_fallen = phase_ == Phase::slow_climb && fall_.is_real();
  if (fallback_.can_restore || has_fallen || ceiling_) return RatePath::kHighestRate;
  if (fallback_.own_rate) return *fallback_.own_rate;
  const bool is_steady = range_test_.relative_noise() < kSteadyNoise;
  return is_steady ? kHighestRateIfSteady : kSafeRate;
}

bool PeakSearch::has_waited_at_harmless_rate() const {
  const std::vector<RangeTest::Block>& blocks = range_test_.blocks();
  if (blocks.size() < kBlocksAtLimit) return false;
  const RangeTest::Block& start_of_wait = blocks[blocks.size() - kBlocksAtLimit];
  return start_of_wait.place > std::log10(kNearLimit * harmless_rate());
}

double PeakSearch::last_finite_rate() const {
  if (range_test_.blocks().empty()) return 0;
  return std::pow(10.0, range_test_.blocks().back().place);
}

// The search must end when the decay begins, or when it has no room to record more.
bool PeakSearch::is_out_of_time(std::int64_t now) const {
  if (range_test_.blocks().size() == RangeTest::kMaxBlocks || path_.is_nearly_full()) return true;
  return steps_ && as_double(now) >= kDecayStart * as_double(*steps_);
}

}  // namespace paceline
