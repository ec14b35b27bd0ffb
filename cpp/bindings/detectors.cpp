#include "arguments.hpp"
#include "bindings.hpp"
#include "fast_calls.hpp"
#include "kind.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

constexpr const char* kUpdateDoc = R"(update($self, /, value)
--

Take the next value, and return whether the detector's condition holds.

Args:
    value: The next loss or metric. It may be NaN or infinite.)";

constexpr const char* kUpdateWithRateDoc = R"(update($self, /, value, rate)
--

Take the next value, and return whether the detector's condition holds.

Args:
    value: The next loss or metric. It may be NaN or infinite.
    rate: The current learning rate.)";

constexpr const char* kScanDoc = R"(scan(self, /, array, rates=None)
--

Call `update` for each value in turn, and return the answers as an array of bools.

Ctrl-C interrupts a long scan, and leaves the detector as it was before the scan.

Args:
    array: The values, oldest first. They follow any that the detector has already taken.
    rates: The learning rate at each value. With these, the detector allows for warm-ups and
        restarts, as it does in a rule.)";

constexpr const char* kLoadDetectorDoc = R"(load_state_dict(self, /, state)
--

Restore a saved state, or raise ValueError and change nothing.

Args:
    state: What `state_dict` returned, for a detector of the same kind with the same arguments.)";

constexpr const char* kStepsWithoutDecreaseDoc = R"(steps_without_decrease(self, /, robust=False)
--

Return `count_steps_without_decrease` of the values in the window, at this detector's `confidence`.

Unlike `update`, this reads the whole window.

Args:
    robust: Whether to leave the worst `trim` share of the values out of the fit, as
        `count_steps_without_decrease_robust` does.)";

template <class D>
constexpr bool kTakesRate = std::is_invocable_v<decltype(&D::update), D&, double, double>;

template <class D>
PyObject* update(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    if constexpr (kTakesRate<D>) {
      static constexpr Signature<2> kSignature{"update(value, rate)", {"value", "rate"}, 2};
      const auto bound = match(kSignature, args, count, keywords);
      const double value = to_number(bound[0], "update: value");
      return verdict(Box<D>::of(self).update(value, to_number(bound[1], "update: rate")));
    } else {
      static constexpr Signature<1> kSignature{"update(value)", {"value"}, 1};
      const double value = to_number(match(kSignature, args, count, keywords)[0], "update: value");
      return verdict(Box<D>::of(self).update(value));
    }
  });
}

std::vector<double> to_rates(py::handle given, std::size_t count) {
  std::vector<double> rates = to_series(given, "scan: rates");
  if (rates.size() != count) {
    refuse("scan: rates", "be as many as the values, which are " + std::to_string(count),
           std::to_string(rates.size()));
  }
  for (const double rate : rates) checked_at_least("scan: each rate", rate, 0);
  return rates;
}

// An update at `rates[i]`, which allows for a rise of the rate as a rule does.
template <class D>
bool update_at(D& detector, double value, const std::vector<double>& rates, std::size_t i) {
  if (i > 0 && is_rise(rates[i - 1], rates[i])) detector.rate_rose();
  if constexpr (std::is_base_of_v<detail::EpisodeDetector<D>, D>) {
    return detector.update_at_rate(value, rates[i]);
  } else {
    return detector.update(value);
  }
}

template <class D>
py::array_t<bool> scan(D& detector, py::handle array, py::handle given_rates) {
  const std::vector<double> values = to_series(array, "scan: array");
  const auto rates =
      given_rates.is_none() ? std::vector<double>() : to_rates(given_rates, values.size());
  py::array_t<bool> verdicts(static_cast<py::ssize_t>(values.size()));
  bool* const out = verdicts.mutable_data();
  // A long scan works on a copy, so that Ctrl-C leaves the detector as it was. The GIL stays held:
  // it is what keeps other threads away.
  std::optional<D> copy;
  D& scanning = values.size() > kBetweenSignals ? copy.emplace(detector) : detector;
  for (std::size_t done = 0; done < values.size(); done += kBetweenSignals) {
    if (done > 0) check_signals();
    const std::size_t end = std::min(done + kBetweenSignals, values.size());
    if (!rates.empty()) {
      for (std::size_t i = done; i < end; ++i) out[i] = update_at(scanning, values[i], rates, i);
    } else if constexpr (std::is_same_v<D, Trend>) {
      scanning.scan(values.data() + done, out + done, end - done);
    } else {
      for (std::size_t i = done; i < end; ++i) out[i] = scanning.update(values[i]);
    }
  }
  if (copy) detector = std::move(*copy);
  return verdicts;
}

void add_own_methods(BoxType<Trend>& type) {
  type.def(
          "__len__", [](const Trend& self) { return self.size(); },
          "__len__(self, /)\n--\n\nThe number of values that the window holds.")
      .def(
          "steps_without_decrease",
          [](const Trend& self, py::handle robust) {
            return self.steps_without_decrease(to_flag(robust, "robust"));
          },
          "robust"_a = false, kStepsWithoutDecreaseDoc);
}

template <class D>
void bind_detector(py::module_& module) {
  static PyMethodDef methods[] = {
      fast_method("update", &update<D>, kTakesRate<D> ? kUpdateWithRateDoc : kUpdateDoc), {}};
  KindType<D> type(module, {{Py_tp_methods, methods}});
  type.def(
          "reset", [](D& self) { self.reset(); },
          "reset(self, /)\n--\n\nForget every value, as if it had just been built.")
      .def(
          "state_dict", [](const D& self) { return write_state(self.state()); },
          "state_dict(self, /)\n--\n\nReturn all that the detector remembers, as plain builtins "
          "for a checkpoint.")
      .loaded_by([](D& self, py::handle state) { self.load(read_state(state)); }, kLoadDetectorDoc);
  if constexpr (!kTakesRate<D>) {
    type.def("scan", &scan<D>, "array"_a, "rates"_a = py::none(), kScanDoc);
  }
  if constexpr (std::is_same_v<D, Trend>) add_own_methods(type);
}

template <class... Each>
void bind_each_detector(py::module_& module, Kinds<Each...>) {
  (bind_detector<Each>(module), ...);
}

}  // namespace

void bind_detectors(py::module_& module) {
  module.attr("MAX_WINDOW") = kMaxWindow;
  module.def(
      "higher_is_better", [](py::handle name) { return higher_is_better(to_text(name, "metric")); },
      "metric"_a, "higher_is_better(metric)\n--\n\nWhether a metric's name says so.");
  bind_each_detector(module, Detectors{});
}

}  // namespace paceline::bindings
