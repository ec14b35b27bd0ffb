#include <algorithm>

#include "arguments.hpp"
#include "bindings.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

py::handle event_type;  // Lives as long as the process.

Controller make_controller(py::handle schedule, const py::args& items) {
  std::int64_t held = 0;
  for (const py::handle item : items) {
    const Rule* rule = Box<Rule>::find(item);
    if (!rule) refuse_type("Controller: each rule", "a Rule(detector, action)", item);
    held += static_cast<std::int64_t>(rule->detector().capacity());
  }
  // Before any copy: one rule, given a thousand times, is small in Python and would be huge here.
  checked_count("Controller: the sum of the rules' windows", held, 0, kMaxValuesHeld);
  std::vector<Rule> rules;
  for (const py::object& item : to_items(items, "Controller: rules", kMaxRules)) {
    rules.push_back(*Box<Rule>::find(item));
  }
  return Controller(to_schedule(schedule, "Controller: schedule"), std::move(rules));
}

py::list latest_events(const Controller& controller, std::size_t most) {
  const std::deque<Event>& all = controller.run().events;
  const std::vector<Event> latest(
      all.end() - static_cast<std::ptrdiff_t>(std::min(most, all.size())), all.end());
  py::list events;
  for (const Event& event : latest) {
    events.append(event_type(event.step, name_of(event.kind),
                             event.metric.empty() ? py::none() : py::cast(event.metric),
                             or_none(event.value), event.old_rate, event.new_rate));
  }
  return events;
}

py::tuple copies_of_rules(const Controller& controller) {
  std::vector<Rule> rules = controller.rules();
  py::list list;
  for (Rule& rule : rules) list.append(Box<Rule>::make(std::move(rule)));
  return list;
}

py::tuple metrics_of(const Controller& controller) {
  std::vector<std::string> metrics;
  for (const Rule& rule : controller.rules()) metrics.push_back(rule.metric());
  py::dict unique;
  for (const std::string& metric : metrics) unique[py::str(metric)] = py::none();
  return unique;
}

double observe(Controller& self, py::handle metric, py::handle value) {
  const std::string name = to_text(metric, "observe: metric");
  const double number = to_number(value, "observe: value");
  if (!self.watches(name)) warn("No rule watches the metric " + excerpt(quoted_text(name), 120));
  return self.observe(name, number);
}

double deliver(Controller& self, py::handle first_step, py::handle items) {
  std::int64_t step = to_whole(first_step, "first_step");
  std::vector<std::optional<double>> losses;
  for (const py::object& item : to_items(items, "losses", kMaxWindow)) {
    losses.push_back(to_optional_number(item, "each loss"));
  }
  for (const std::optional<double>& loss : losses) self.deliver(step++, loss);
  return self.rate();
}

double obey(Controller& self, py::handle rate, py::handle anneal, py::handle stop) {
  Orders orders{to_optional_number(rate, "learning_rate"), {}, to_flag(stop, "stop")};
  if (!anneal.is_none()) orders.anneal = to_whole(anneal, "anneal");
  return self.obey(orders);
}

void load(Controller& self, py::handle state) { self.load(read_controller_state(state), &warn); }

py::tuple reduce(const Controller& self) {
  const py::object arguments = py::make_tuple(self.schedule()) + copies_of_rules(self);
  const py::handle type(reinterpret_cast<PyObject*>(Box<Controller>::type));
  return py::make_tuple(type, arguments, write_state(self.state()));
}

}  // namespace

void bind_controller(py::module_& module) {
  const py::object namedtuple = py::module_::import("collections").attr("namedtuple");
  event_type =
      namedtuple("Event", "step kind metric value old_rate new_rate", "module"_a = "paceline")
          .release();
  event_type.attr("__doc__") = "A decision. `step` is the first update that uses `new_rate`.";
  module.attr("Event") = event_type;

  BoxType<Controller>(module, "Controller", R"(Controller(schedule, *rules)
--

A schedule, the rules that watch the run, and all the state of both.

>>> c = Controller(0.1, Rule(Patience(2), Cut(0.5)))
>>> [c.advance(loss) for loss in (1.0, 1.0, 1.0)]
[0.1, 0.1, 0.05])",
                      {{Py_tp_methods, controller_methods()}, {Py_tp_getset, controller_getters()}})
      .constructor(&make_controller, "schedule"_a)
      .property("schedule", &Controller::schedule)
      .property("rules", &copies_of_rules, "Copies of the rules, with their detectors as they are.")
      .property("metrics", &metrics_of, "The names of the metrics that the rules watch.")
      .property(
          "scale", [](const Controller& self) { return self.run().scale; },
          "The product of the cuts so far.")
      .property(
          "pinned", [](const Controller& self) { return or_none(self.run().pin); },
          "The pinned rate, or None.")
      .property(
          "annealing", [](const Controller& self) { return self.run().annealing.has_value(); },
          "Whether an anneal has begun.")
      .property(
          "events", [](const Controller& self) { return latest_events(self, kMaxEvents); },
          "The latest 10,000 events, oldest first.")
      .def("observe", &observe, "metric"_a, "value"_a,
           "observe(self, /, metric, value)\n--\n\nFeed the rules on `metric`; return the rate.")
      .def(
          "apply",
          [](Controller& self, py::handle action) {
            return self.apply(to_action(action, "apply: action"));
          },
          "action"_a, "apply(self, /, action)\n--\n\nCut, anneal or stop by hand; return the rate.")
      .def(
          "pin",
          [](Controller& self, py::handle rate) {
            return self.pin(to_optional_number(rate, "pin: rate"));
          },
          "rate"_a, "pin(self, /, rate)\n--\n\nHold the rate until `pin(None)`; return the rate.")
      .def(
          "seek",
          [](Controller& self, py::handle step) { return self.seek(to_whole(step, "seek: step")); },
          "step"_a,
          "seek(self, /, step)\n--\n\nMove to `step` without feeding any rule; return the rate.")
      .def(
          "state_dict", [](const Controller& self) { return write_state(self.state()); },
          "state_dict(self, /)\n--\n\nAll the state, as plain builtins with a format version.")
      .loaded_by(
          &load,
          "load_state_dict(self, /, state)\n--\n\n"
          "Restore all of `state`, or raise ValueError and change nothing.\n\n"
          "If it was saved under another schedule or other rules, these win, with a warning.")
      .def("__reduce__", &reduce)
      .def("_latest_events", &latest_events)
      .def("_deliver", &deliver)
      .def("_obey", &obey);
}

}  // namespace paceline::bindings
