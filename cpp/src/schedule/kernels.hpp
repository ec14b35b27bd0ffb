// The loops over arrays of steps, each vectorised.
#pragma once

#include <cstddef>
#include <cstdint>

#include "schedule/segment.hpp"

namespace paceline {

// Copies steps as doubles, with -0 made 0. Says whether all are finite and not negative.
bool load_steps(const double* steps, double* out, std::size_t count);
bool load_steps(const std::int64_t* steps, double* out, std::size_t count);

// How many values, from the first on, lie in [low, high). NaN lies nowhere.
std::size_t count_leading_within(const double* values, std::size_t count, double low, double high);

void fill_segment(const Segment& segment, const double* steps, double* out, std::size_t count);

// The length of the run that starts at steps[0] and stays in [start, end): at least 1.
inline std::size_t run_length(const double* steps, std::size_t count, double start, double end) {
  if (count == 1 || !(steps[1] >= start && steps[1] < end)) return 1;
  return 1 + count_leading_within(steps + 1, count - 1, start, end);
}

// Fills such a run from one segment, and returns its length.
inline std::size_t fill_run(const Segment& segment, double start, double end, const double* steps,
                            double* out, std::size_t count) {
  const std::size_t run = run_length(steps, count, start, end);
  if (run == 1) {
    *out = segment.at(*steps);
  } else {
    fill_segment(segment, steps, out, run);
  }
  return run;
}

}  // namespace paceline
