#include "bindings.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

Mode to_mode(py::handle mode, const std::string& detector) {
  return mode_named(to_text(mode, detector + ": mode"), detector + ": mode");
}

template <class D>
class DetectorType : public BoxType<D> {
 public:
  DetectorType(py::module_& module, const char* name, const char* doc)
      : BoxType<D>(module, name, doc, {{Py_tp_methods, detector_methods<D>()}}) {
    const auto load = [](D& self, py::handle state) {
      self.load(read_detector_state(state, self.text()));
    };
    this->def(
            "reset", [](D& self) { self.reset(); }, "reset(self, /)\n--\n\nForget every value.")
        .def(
            "state_dict", [](const D& self) { return write_state(self.text(), self.state()); },
            "state_dict(self, /)\n--\n\nThe detector's state, as plain builtins.")
        .loaded_by(load,
                   "load_state_dict(self, /, state)\n--\n\n"
                   "Restore the state of a detector with the same arguments, or raise ValueError.");
    if constexpr (!std::is_same_v<D, NonFinite>) {
      this->property("mode", [](const D& self) { return name_of(self.mode()); });
      if constexpr (!std::is_same_v<D, Patience>) {
        this->property(
            "skipped", [](const D& self) { return self.skipped(); },
            "How many non-finite values were left out.");
      }
    }
  }
};

py::array_t<bool> scan(Trend& trend, py::handle array) {
  const std::vector<double> values = to_series(array, "scan: array");
  py::array_t<bool> verdicts(static_cast<py::ssize_t>(values.size()));
  bool* const out = verdicts.mutable_data();
  // The GIL stays held: it is what keeps other threads away from the detector.
  for (std::size_t i = 0; i < values.size(); ++i) out[i] = trend.update(values[i]);
  return verdicts;
}

void bind_trend(py::module_& module) {
  DetectorType<Trend>(module, "Trend", R"(Trend(window, *, confidence=0.51, trim=0.1, mode='min')
--

dlib's test of whether the last `window` values have stopped falling, at O(log window) a step.

`update` is true when the window is full and a line fitted to it falls with a probability below
`confidence`, both as it is and without its highest `trim` share of values.

>>> Trend(3).scan([3, 2, 1, 2, 3]).tolist()
[False, False, False, True, True])")
      .constructor(
          [](py::handle window, py::handle confidence, py::handle trim, py::handle mode) {
            return Trend{to_whole(window, "Trend: window"),
                         to_number(confidence, "Trend: confidence"), to_number(trim, "Trend: trim"),
                         to_mode(mode, "Trend")};
          },
          "window"_a, py::kw_only(), "confidence"_a = 0.51, "trim"_a = 0.1, "mode"_a = "min")
      .pickled_by({"window", "confidence", "trim", "mode"})
      .property("window", &Trend::window)
      .property("confidence", &Trend::confidence)
      .property("trim", &Trend::trim)
      .property("slope", &Trend::slope, "The least-squares change per step of the values held.")
      .property("probability_of_decrease", &Trend::probability_of_decrease,
                "The probability that the values held are improving.")
      .def("__len__", [](const Trend& self) { return self.size(); })
      .def("scan", &scan, "array"_a,
           "scan(self, /, array)\n--\n\nAn `update` for each value, as an array of bools.")
      .def(
          "steps_without_decrease",
          [](const Trend& self, py::handle robust) {
            return self.steps_without_decrease(to_flag(robust, "robust"));
          },
          "robust"_a = false,
          "steps_without_decrease(self, /, robust=False)\n--\n\n"
          "dlib's count over the values held. Unlike `update`, this reads them all.");
}

void bind_counters(py::module_& module) {
  DetectorType<Patience>(module, "Patience",
                         R"(Patience(patience, *, atol=0.0, rtol=0.0, mode='min')
--

True from the `patience`-th value in a row that fails to beat the best by atol + rtol * abs(best).

That is Keras's count; torch's `patience=p` is `Patience(p + 1)`.)")
      .constructor(
          [](py::handle patience, py::handle atol, py::handle rtol, py::handle mode) {
            return Patience{to_whole(patience, "Patience: patience"),
                            to_number(atol, "Patience: atol"), to_number(rtol, "Patience: rtol"),
                            to_mode(mode, "Patience")};
          },
          "patience"_a, py::kw_only(), "atol"_a = 0.0, "rtol"_a = 0.0, "mode"_a = "min")
      .pickled_by({"patience", "atol", "rtol", "mode"})
      .property("patience", &Patience::patience)
      .property("atol", &Patience::atol)
      .property("rtol", &Patience::rtol);

  DetectorType<LastK>(module, "LastK", R"(LastK(k, threshold=0.0, *, mode='min')
--

True when none of the last `k` values beats the first of them by more than `threshold`.)")
      .constructor(
          [](py::handle k, py::handle threshold, py::handle mode) {
            return LastK{to_whole(k, "LastK: k"), to_number(threshold, "LastK: threshold"),
                         to_mode(mode, "LastK")};
          },
          "k"_a, "threshold"_a = 0.0, py::kw_only(), "mode"_a = "min")
      .pickled_by({"k", "threshold", "mode"})
      .property("k", &LastK::k)
      .property("threshold", &LastK::threshold);

  DetectorType<NonFinite>(module, "NonFinite", R"(NonFinite(count=1)
--

True when the last `count` values were all NaN or infinite.)")
      .constructor([](py::handle count) { return NonFinite(to_whole(count, "NonFinite: count")); },
                   "count"_a = 1)
      .pickled_by({"count"})
      .property("count", &NonFinite::count);
}

py::tuple tiers_tuple(const std::vector<Tier>& tiers) {
  py::list list;
  for (const Tier& tier : tiers) list.append(py::make_tuple(tier.drop, tier.loss, tier.rate));
  return list;
}

Tiered make_tiered(py::handle items, py::handle mode) {
  std::vector<Tier> tiers;
  for (const py::object& item : to_items(items, "Tiered: tiers", Tiered::kMaxTiers)) {
    const auto fields = to_fields(item, "Tiered: each tier", "(drop, loss, rate)", 3);
    tiers.push_back({to_number(fields[0], "Tiered: each drop"),
                     to_number(fields[1], "Tiered: each loss"),
                     to_number(fields[2], "Tiered: each rate")});
  }
  return Tiered(std::move(tiers), to_mode(mode, "Tiered"));
}

void bind_tiered(py::module_& module) {
  DetectorType<Tiered>(
      module, "Tiered",
      R"(Tiered(tiers=((0.015, 0.5, 2e-05), (0.008, 0.15, 1e-05), (0.003, 0.1, 5e-06)), *, mode='min')
--

True when, for some tier (drop, loss, rate), the value fell by less than `drop` from a previous one
below `loss`, while the current rate is above `rate`. The default tiers are the MAC network's.)")
      .constructor(&make_tiered, "tiers"_a = tiers_tuple(Tiered::default_tiers()), py::kw_only(),
                   "mode"_a = "min")
      .pickled_by({"tiers", "mode"})
      .property("tiers", [](const Tiered& self) { return tiers_tuple(self.tiers()); });
}

void bind_dlib_functions(py::module_& module) {
  module.def(
      "count_steps_without_decrease",
      [](py::handle series, py::handle probability) {
        return count_steps_without_decrease(to_series(series, "time_series"),
                                            to_number(probability, "probability_of_decrease"));
      },
      "time_series"_a, "probability_of_decrease"_a = 0.51,
      "count_steps_without_decrease(time_series, probability_of_decrease=0.51)\n--\n\n"
      "dlib's count: the length of the longest suffix that does not fall with that probability.");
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
      "The same count, with the highest `quantile_discard` of the values left out of the fit.");
  module.def(
      "probability_that_sequence_is_increasing",
      [](py::handle series) {
        return probability_that_sequence_is_increasing(to_series(series, "time_series"));
      },
      "time_series"_a,
      "probability_that_sequence_is_increasing(time_series)\n--\n\n"
      "dlib's probability that a line fitted to at least 3 values rises.");
}

}  // namespace

void bind_detectors(py::module_& module) {
  module.attr("MAX_WINDOW") = kMaxWindow;
  bind_trend(module);
  bind_counters(module);
  bind_tiered(module);
  bind_dlib_functions(module);
}

}  // namespace paceline::bindings
