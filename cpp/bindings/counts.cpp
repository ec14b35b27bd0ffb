// The drop-ins for dlib's functions.
#include "bindings.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

constexpr const char* kCountDoc =
    R"(count_steps_without_decrease(time_series, probability_of_decrease=0.51)
--

Count the latest values that show no decrease, as dlib's function of this name does.

Args:
    time_series: The values, oldest first. A non-finite one raises ValueError.
    probability_of_decrease: The probability of a fall from which a stretch counts as falling. It
        must be above 0.5 and below 1.

Returns:
    The length of the longest stretch at the end of the series whose fitted line is not falling.
    A fit needs 3 values, so it is 0 if there is no such stretch of 3 or more.

Example:
    >>> count_steps_without_decrease([9, 7, 5, 1, 1, 1, 1])
    4)";

constexpr const char* kRobustCountDoc =
    R"(count_steps_without_decrease_robust(time_series, probability_of_decrease=0.51, quantile_discard=0.1)
--

Count the latest values that show no decrease, with the highest values left out of the fit.

It gives the result of dlib's function of this name. A few bad batches do not hide a fall from it,
as they can from `count_steps_without_decrease`.

Args:
    time_series: The values, oldest first. A non-finite one raises ValueError.
    probability_of_decrease: The probability of a fall from which a stretch counts as falling. It
        must be above 0.5 and below 1.
    quantile_discard: The share of the values, from 0 to 1, that is left out as the highest.

Returns:
    The length of the longest stretch at the end of the series whose fitted line is not falling,
    or 0 if there is none. Values that were left out of the fit count towards that length.

Example:
    >>> count_steps_without_decrease([5, 4, 3, 2, 1, 99])
    6
    >>> count_steps_without_decrease_robust([5, 4, 3, 2, 1, 99], quantile_discard=0.2)
    0)";

constexpr const char* kIncreasingDoc = R"(probability_that_sequence_is_increasing(time_series)
--

The probability that a line fitted to the values rises, as dlib's function of this name gives it.

Args:
    time_series: At least 3 values, oldest first. A non-finite one raises ValueError.

Example:
    >>> round(probability_that_sequence_is_increasing([1, 2, 1]), 3)
    0.5)";

}  // namespace

void bind_counts(py::module_& module) {
  module.def(
      "count_steps_without_decrease",
      [](py::handle series, py::handle probability) {
        return count_steps_without_decrease(to_series(series, "time_series"),
                                            to_number(probability, "probability_of_decrease"));
      },
      "time_series"_a, "probability_of_decrease"_a = 0.51, kCountDoc);
  module.def(
      "count_steps_without_decrease_robust",
      [](py::handle series, py::handle probability, py::handle discard) {
        return count_steps_without_decrease_robust(
            to_series(series, "time_series"), to_number(probability, "probability_of_decrease"),
            to_number(discard, "quantile_discard"));
      },
      "time_series"_a, "probability_of_decrease"_a = 0.51, "quantile_discard"_a = 0.1,
      kRobustCountDoc);
  module.def(
      "probability_that_sequence_is_increasing",
      [](py::handle series) {
        return probability_that_sequence_is_increasing(to_series(series, "time_series"));
      },
      "time_series"_a, kIncreasingDoc);
}

}  // namespace paceline::bindings
