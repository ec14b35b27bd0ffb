#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace paceline {

// The value that would stand at `rank` if they were sorted. On noise, std::nth_element spends its
// time on mispredicted branches, so the first rounds partition without any.
inline double value_at_rank(std::vector<double> values, std::size_t rank) {
  double *first = values.data(), *last = first + values.size(), *const wanted = first + rank;
  for (int round = 0; round < 16 && last - first > 8; ++round) {
    const double a = *first, b = first[(last - first) / 2], c = last[-1];
    const double pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    double* split = first;
    for (double* place = first; place < last; ++place) {
      const double value = *place;
      *place = *split;
      *split = value;
      split += value < pivot;
    }
    if (split == first) break;  // Ties.
    (wanted < split ? last : first) = split;
  }
  std::nth_element(first, wanted, last);
  return *wanted;
}

}  // namespace paceline
