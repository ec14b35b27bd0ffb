// The drop-ins for dlib's functions.
#include "bindings.hpp"

namespace paceline::bindings {

using namespace py::literals;

void bind_counts(py::module_& module) {
  module.def(
      "count_steps_without_decrease",
      [](py::handle series, py::handle probability) {
        return count_steps_without_decrease(to_series(series, "time_series"),
                                            to_number(probability, "probability_of_decrease"));
      },
      "time_series"_a, "probability_of_decrease"_a = 0.51,
      "count_steps_without_decrease(time_series, probability_of_decrease=0.51)\n--\n\n"
      "dlib's count: the length of the longest suffix that does not fall with that probability.\n\n"
      ">>> count_steps_without_decrease([9, 7, 5, 1, 1, 1, 1])\n4");
  module.def(
      "count_steps_without_decrease_robust",
      [](py::handle series, py::handle probability, py::handle discard) {
        return count_steps_without_decrease_robust(
            to_series(series, "time_series"), to_number(probability, "probability_of_decrease"),
            to_number(discard, "quantile_discard"));
      },
      "time_series"_a, "probability_of_decrease"_a = 0.51, "quantile_discard"_a = 0.1,
      "count_steps_without_decrease_robust(time_series, probability_of_decrease=0.51, "
      "quantile_discard=0.1)\n--\n\n"
      "The same count, with the highest `quantile_discard` of the values left out of the fit.\n\n"
      ">>> count_steps_without_decrease_robust([5, 4, 3, 2, 1, 99], quantile_discard=0.2)\n0");
  module.def(
      "probability_that_sequence_is_increasing",
      [](py::handle series) {
        return probability_that_sequence_is_increasing(to_series(series, "time_series"));
      },
      "time_series"_a,
      "probability_that_sequence_is_increasing(time_series)\n--\n\n"
      "dlib's probability that a line fitted to at least 3 values rises.\n\n"
      ">>> round(probability_that_sequence_is_increasing([1, 2, 1]), 3)\n0.5");
}

}  // namespace paceline::bindings
