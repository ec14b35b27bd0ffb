// The stored format of detectors and controllers: plain builtins that strict JSON can hold.
// This file checks the types; the core checks the values.
#include <cmath>

#include "arguments.hpp"
#include "bindings.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

constexpr std::int64_t kVersion = 1;
constexpr std::size_t kMaxScheduleText = 8'000'000, kMaxRuleText = 100'000, kMaxName = 1000;

// A value somewhere in a state, and its place there for error messages.
class Field {
 public:
  Field(py::handle value, std::string place)
      : value_(py::reinterpret_borrow<py::object>(value)), place_(std::move(place)) {}

  Field operator[](const char* key) const {
    expect(PyDict_Check(value_.ptr()), "a dict");
    PyObject* const found = PyDict_GetItemString(value_.ptr(), key);
    if (!found) throw py::value_error(place_ + " is damaged: it has no '" + key + "'");
    return {found, place_ + "['" + key + "']"};
  }

  bool is_none() const { return value_.is_none(); }
  bool is_text() const { return PyUnicode_Check(value_.ptr()); }

  bool flag() const {
    expect(PyBool_Check(value_.ptr()), "a bool");
    return value_.ptr() == Py_True;
  }

  std::int64_t whole() const {
    expect(PyLong_CheckExact(value_.ptr()), "an int");
    return to_whole(value_, place_);
  }

  double number() const {
    expect(is_plain_number(value_), "a number");
    return to_number(value_, place_);
  }

  std::string text(std::size_t most) const {
    expect(is_text(), "a string");
    check_size(static_cast<std::size_t>(PyUnicode_GetLength(value_.ptr())), most);
    return to_text(value_, place_);
  }

  std::int64_t length() const {
    expect(PyList_CheckExact(value_.ptr()) || PyTuple_CheckExact(value_.ptr()), "a list");
    return PySequence_Fast_GET_SIZE(value_.ptr());
  }

  std::vector<Field> items(std::size_t most) const {
    std::vector<Field> fields;
    for (const py::handle item : snapshot(most)) {
      fields.emplace_back(item, place_ + "[" + std::to_string(fields.size()) + "]");
    }
    return fields;
  }

  std::vector<double> numbers(std::size_t most) const {
    std::vector<double> values;
    for (const py::handle item : snapshot(most)) {
      if (!is_plain_number(item)) Field(item, "each of " + place_).expect(false, "a number");
      values.push_back(to_number(item, place_));
    }
    return values;
  }

 private:
  static bool is_plain_number(py::handle value) {
    return PyFloat_Check(value.ptr()) || PyLong_CheckExact(value.ptr());
  }

  void expect(bool holds, const std::string& kind) const {
    if (!holds) refuse(place_, "be " + kind, Py_TYPE(value_.ptr())->tp_name);
  }

  void check_size(std::size_t size, std::size_t most) const {
    if (size > most) {
      refuse(place_, "have a length of at most " + std::to_string(most), std::to_string(size));
    }
  }

  py::tuple snapshot(std::size_t most) const {
    check_size(static_cast<std::size_t>(length()), most);
    return value_;
  }

  py::object value_;
  std::string place_;
};

Field open_state(py::handle state) {
  Field root(state, "state");
  const std::int64_t version = root["version"].whole();
  if (version > kVersion) {
    throw py::value_error("state has format version " + std::to_string(version) +
                          ", from a newer paceline: this one reads up to version " +
                          std::to_string(kVersion));
  }
  checked_count("state['version']", version, 1);
  return root;
}

void write_detector(const DetectorState& state, py::dict& out) {
  py::list values;
  for (const double value : state.values) values.append(value);
  out["values"] = values;
  out["count"] = state.count;
  out["skipped"] = state.skipped;
}

DetectorState read_detector(const Field& field) {
  return {field["values"].numbers(kMaxWindow), field["count"].whole(), field["skipped"].whole()};
}

// JSON has no NaN or infinity, and NaN would make equal states unequal, so those go as text.
py::object write_event_value(std::optional<double> value) {
  return value && !std::isfinite(*value) ? py::str(number_text(*value)) : or_none(value);
}

std::optional<double> read_event_value(const Field& field) {
  if (field.is_none()) return std::nullopt;
  for (const double special : {HUGE_VAL, -HUGE_VAL, std::nan("")}) {
    if (field.is_text() && field.text(kMaxName) == number_text(special)) return special;
  }
  return field.number();
}

py::dict write_event(const Event& event) {
  return py::dict("step"_a = event.step, "kind"_a = name_of(event.kind), "metric"_a = event.metric,
                  "value"_a = write_event_value(event.value), "old_rate"_a = event.old_rate,
                  "new_rate"_a = event.new_rate);
}

Event read_event(const Field& field) {
  return {field["step"].whole(),          event_kind_named(field["kind"].text(kMaxName)),
          field["metric"].text(kMaxName), read_event_value(field["value"]),
          field["old_rate"].number(),     field["new_rate"].number()};
}

py::object write_annealing(const std::optional<Annealing>& annealing) {
  if (!annealing) return py::none();
  return py::dict("steps"_a = annealing->anneal.steps(),
                  "shape"_a = name_of(annealing->anneal.shape()), "start"_a = annealing->start,
                  "from_rate"_a = annealing->from_rate);
}

std::optional<Annealing> read_annealing(const Field& field) {
  if (field.is_none()) return std::nullopt;
  const Shape shape = shape_named(field["shape"].text(kMaxName), "state: the anneal's shape");
  return Annealing{Anneal(field["steps"].whole(), shape), field["start"].whole(),
                   field["from_rate"].number()};
}

}  // namespace

py::dict write_state(const std::string& detector, const DetectorState& state) {
  py::dict out("version"_a = kVersion, "detector"_a = detector);
  write_detector(state, out);
  return out;
}

DetectorState read_detector_state(py::handle state, const std::string& detector) {
  const Field root = open_state(state);
  const std::string saved = root["detector"].text(kMaxRuleText);
  if (saved != detector) refuse("state", "be that of " + excerpt(detector, 120), saved);
  return read_detector(root);
}

py::dict write_state(const ControllerState& state) {
  py::list rules, events;
  for (const RuleState& rule : state.rules) {
    py::dict out("rule"_a = rule.rule, "cooldown_left"_a = rule.progress.cooldown_left,
                 "first_step"_a = rule.progress.first_step);
    write_detector(rule.detector, out);
    rules.append(out);
  }
  const RunState& run = state.run;
  for (const Event& event : run.events) events.append(write_event(event));
  return py::dict(
      "version"_a = kVersion, "schedule"_a = state.schedule, "step"_a = run.step,
      "scale"_a = run.scale, "floor"_a = run.floor, "pin"_a = or_none(run.pin),
      "anneal"_a = write_annealing(run.annealing), "stopped"_a = run.stopped,
      "in_nonfinite_run"_a = run.in_nonfinite_run, "pin_was_ordered"_a = run.pin_was_ordered,
      "ordered_anneal"_a = or_none(run.ordered_anneal), "rules"_a = rules, "events"_a = events);
}

ControllerState read_controller_state(py::handle saved) {
  const Field root = open_state(saved);
  ControllerState state{root["schedule"].text(kMaxScheduleText), {}, {}};
  const std::vector<Field> rules = root["rules"].items(kMaxRules);
  std::int64_t held = 0;
  for (const Field& rule : rules) held += rule["values"].length();
  checked_count("state: the number of values in all", held, 0, kMaxValuesHeld);
  for (const Field& rule : rules) {
    state.rules.push_back(
        {rule["rule"].text(kMaxRuleText), read_detector(rule),
         RuleProgress{rule["cooldown_left"].whole(), rule["first_step"].whole()}});
  }
  RunState& run = state.run;
  run.step = root["step"].whole();
  run.scale = root["scale"].number();
  run.floor = root["floor"].number();
  if (!root["pin"].is_none()) run.pin = root["pin"].number();
  run.annealing = read_annealing(root["anneal"]);
  run.stopped = root["stopped"].flag();
  run.in_nonfinite_run = root["in_nonfinite_run"].flag();
  run.pin_was_ordered = root["pin_was_ordered"].flag();
  if (!root["ordered_anneal"].is_none()) run.ordered_anneal = root["ordered_anneal"].whole();
  for (const Field& event : root["events"].items(kMaxEvents))
    run.events.push_back(read_event(event));
  return state;
}

}  // namespace paceline::bindings
