// The settings and helpers that several of the search's source files use.
#pragma once

#include <cstdint>

namespace paceline {

// The rate at which the fast climb starts.
inline constexpr double kFirstRate = 1e-7;

// The highest rate that is used before any loss has arrived. Lower ones hardly change a model.
inline constexpr double kHighestRateWithoutLosses = 1e-5;

// The highest rate that is tried while the loss has not fallen.
inline constexpr double kHighestRateWithoutFall = 10;

// Few models blow up at this rate, under any optimizer.
inline constexpr double kSafeRate = 1e-4;

// A rate above this share of a limit counts as having reached that limit.
inline constexpr double kNearLimit = 0.99;

// The share of the run at which the decay to 0 begins. The search must have ended by then.
//
// Until then the peak is held, and is not searched for again. A later climb ends worse than holding
// does, and a dip in the rate has the same effect on runs that need a higher rate as on runs that
// need a lower one.
inline constexpr double kDecayStart = 0.6;

// How many non-finite losses in a row show that the rate is too high. Fewer are bad batches.
inline constexpr std::int64_t kNonFiniteInARow = 3;

inline double as_double(std::int64_t count) { return static_cast<double>(count); }

}  // namespace paceline
