// dlib's three statistics over a whole series, oldest value first, in O(n).
// Each throws std::invalid_argument on a non-finite value.
#pragma once

#include <cstddef>
#include <vector>

namespace paceline {

// The length of the longest suffix that does not fall with the given probability.
std::size_t count_steps_without_decrease(const std::vector<double>& time_series,
                                         double probability_of_decrease = 0.51);

// The same, with the highest `quantile_discard` of the values left out of the fit.
std::size_t count_steps_without_decrease_robust(const std::vector<double>& time_series,
                                                double probability_of_decrease = 0.51,
                                                double quantile_discard = 0.1);

// Requires at least 3 values.
double probability_that_sequence_is_increasing(const std::vector<double>& time_series);

}  // namespace paceline
