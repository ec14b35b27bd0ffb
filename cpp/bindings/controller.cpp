#include <algorithm>

#include "arguments.hpp"
#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

// These live as long as the process. The parsers are Python's, and are given when it imports them.
py::handle event_type, schedule_parser, plan_parser;

Schedule to_plans_schedule(py::handle given) {
  const bool is_text = schedule_parser && py::isinstance<py::str>(given);
  return to_schedule(is_text ? schedule_parser(given) : py::reinterpret_borrow<py::object>(given),
                     "Controller: schedule");
}

// The program has moved it by hand, so the next trainer takes it as it is.
Controller& taken_back(Controller& controller) {
  controller.host.is_driven = false;
  return controller;
}

double after_warning(Controller& controller, double rate) {
  if (controller.has_notices()) {
    for (const std::string& notice : controller.take_notices()) warn(notice);
  }
  return rate;
}

// Lets the host write the rate that the program has just changed, and returns that rate.
double after_manual_change(Controller& controller, bool is_replaced = false) {
  if (const auto tell = controller.host.on_manual_change) tell(is_replaced);
  return after_warning(controller, controller.rate());
}

// A host that resumes before the next update applies these again, after its load.
double after_recording(Controller& controller, std::variant<Action, std::optional<double>> change) {
  HostRecord& host = controller.host;
  const bool is_later = std::exchange(host.manual_tick, controller.ticks()) != controller.ticks();
  if (is_later || host.manual_changes.size() >= kMaxRules) host.manual_changes.clear();
  host.manual_changes.push_back(std::move(change));
  return after_manual_change(controller);
}

std::vector<Rule> to_rules(const py::tuple& items) {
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
  return rules;
}

Controller make_search(py::handle steps, const py::args& rules, py::handle ceiling) {
  if (Box<Rule>::find(steps)) throw py::type_error("auto: give steps, or None, before the rules");
  const auto length =
      steps.is_none() ? std::nullopt : std::optional(to_whole(steps, "auto: steps"));
  return Controller(PeakSearch(length, to_optional_number(ceiling, "auto: ceiling")),
                    to_rules(rules));
}

py::tuple copies_of_rules(const Controller& controller) {
  std::vector<Rule> rules = controller.rules();
  py::list list;
  for (Rule& rule : rules) list.append(Box<Rule>::make(std::move(rule)));
  return list;
}

Controller make_controller(py::handle schedule, const py::args& rules) {
  const Controller* const base = Box<Controller>::find(schedule);
  if (!base) return Controller(to_plans_schedule(schedule), to_rules(rules));
  std::vector<Rule> all = to_rules(copies_of_rules(*base) + rules);
  if (base->ticks() > 0 || base->step() > 0 || !base->events().empty()) {
    refuse("Controller: a plan that rules are added to", "be unstarted", base->text());
  }
  return base->search() ? Controller(*base->search(), std::move(all))
                        : Controller(base->schedule(), std::move(all));
}

py::tuple metrics_of(const Controller& controller) {
  std::vector<std::string> metrics(controller.search() ? 1 : 0, std::string(kLoss));
  for (const Rule& rule : controller.rules()) metrics.push_back(rule.metric());
  py::dict unique;
  for (const std::string& metric : metrics) unique[py::str(metric)] = py::none();
  return unique;
}

double observe(Controller& self, py::handle metric, py::handle value) {
  const std::string name = to_text(metric, "observe: metric");
  const double number = to_number(value, "observe: value");
  if (!self.watches(name)) warn("No rule watches the metric " + excerpt(quoted_text(name), 120));
  self.observe(name, number);
  return after_manual_change(self);
}

PyObject* advance(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<2> kSignature{"advance(loss=None, *, by=1)", {"loss", "by"}, 0};
    if (count > 1) throw py::type_error(std::string("expected ") + kSignature.text);
    const auto given = match(kSignature, args, count, keywords);
    const std::optional<double> loss = loss_in(given[0], "advance: loss");
    const std::int64_t by = by_in(given[1]);
    Controller& controller = Box<Controller>::of(self);
    const double rate = controller.advance(loss, by);
    return PyFloat_FromDouble(after_warning(taken_back(controller), rate));
  });
}

PyMethodDef controller_methods[] = {
    fast_method("advance", &advance,
                "advance($self, /, loss=None, *, by=1)\n--\n\n"
                "One update is done, and `step` moves by `by`. Feed the rules on the loss, and\n"
                "return the next rate."),
    {}};

const Controller& held_by(PyObject* self) { return Box<Controller>::of(self); }

PyGetSetDef controller_getters[] = {
    {"rate", [](PyObject* self, void*) { return PyFloat_FromDouble(held_by(self).rate()); },
     nullptr, "The rate for the next update.", nullptr},
    {"step", [](PyObject* self, void*) { return PyLong_FromLongLong(held_by(self).step()); },
     nullptr, "Where the next update is on the schedule.", nullptr},
    {"updates", [](PyObject* self, void*) { return PyLong_FromLongLong(held_by(self).updates()); },
     nullptr, "How many updates are done. It equals `step` unless `by` or `seek` was used.",
     nullptr},
    {"stopped", [](PyObject* self, void*) { return verdict(held_by(self).stopped()); }, nullptr,
     "Whether the run has been told to stop.", nullptr},
    {}};

double seek(Controller& self, py::handle step) {
  self.seek(to_whole(step, "seek: step"));
  return after_manual_change(taken_back(self));
}

void load(Controller& self, py::handle state) {
  self.load(read_state(state), &warn);
  after_manual_change(self, true);
}

py::tuple reduce(const Controller& self) {
  if (self.search()) {
    return py::make_tuple(plan_parser, py::make_tuple(self.text()), write_state(self.state()));
  }
  const py::object arguments = py::make_tuple(self.schedule()) + copies_of_rules(self);
  const py::handle type(reinterpret_cast<PyObject*>(Box<Controller>::type));
  return py::make_tuple(type, arguments, write_state(self.state()));
}

}  // namespace

py::list to_python(const std::vector<Event>& events) {
  py::list list;
  for (const Event& event : events) {
    list.append(event_type(event.step, event.kind,
                           event.metric.empty() ? py::none() : py::cast(event.metric),
                           or_none(event.value), event.old_rate, event.new_rate));
  }
  return list;
}

void bind_controller(py::module_& module) {
  module.def(
      "read_text_with",
      [](py::object parse, py::object parse_plan) {
        schedule_parser = parse.release();
        plan_parser = parse_plan.release();
      },
      "parse"_a, "parse_plan"_a,
      "read_text_with(parse, parse_plan)\n--\n\nFor `Controller(text)`, and for pickles.");
  module.def("auto", &make_search, "steps"_a = py::none(), "ceiling"_a = py::none(),
             R"(auto(steps=None, *rules, ceiling=None)
--

A Controller that finds its own peak rate, from the training loss alone.

The rate climbs from a tiny value until the loss stops falling, settles there, and decays to 0 at
`steps`. With no `steps`, it holds the peak until a Plateau, cools down and stops. It never passes
`ceiling`. The event "peak" has the rate that it found as its value.

>>> auto(10_000, Rule(Divergence(), Rollback()), ceiling=0.1)
auto(10000, Rule(Divergence(), Rollback()), ceiling=0.1))");
  const py::object namedtuple = py::module_::import("collections").attr("namedtuple");
  event_type =
      namedtuple("Event", "step kind metric value old_rate new_rate", "module"_a = "paceline")
          .release();
  event_type.attr("__doc__") =
      "A decision. `step` is the first update that uses `new_rate`.\n\n"
      ">>> c = Controller(0.1)\n>>> _ = c.apply(Cut(0.5))\n>>> c.events[0].kind, "
      "c.events[0].new_rate\n('cut', 0.05)";
  module.attr("Event") = event_type;

  BoxType<Controller>(module, "Controller", R"(Controller(schedule, *rules)
--

A schedule or its text, the rules that watch the run, and all the state of both.

Given an unstarted Controller in place of a schedule, it is a copy of that one with more rules.

>>> c = Controller(0.1, Rule(Patience(2), Cut(0.5)))
>>> [c.advance(loss) for loss in (1.0, 1.0, 1.0)]
[0.1, 0.1, 0.05])",
                      {{Py_tp_methods, controller_methods}, {Py_tp_getset, controller_getters}})
      .constructor(&make_controller, "schedule"_a)
      .property("schedule", &Controller::schedule)
      .property("rules", &copies_of_rules, "Copies of the rules, with their detectors as they are.")
      .property("metrics", &metrics_of, "The names of the metrics that the rules watch.")
      .property(
          "scale", [](const Controller& self) { return self.current().effect<Cut>().scale; },
          "The product of the cuts so far.")
      .property(
          "pinned", [](const Controller& self) { return or_none(self.current().pinned()); },
          "The pinned rate, or None.")
      .property(
          "annealing",
          [](const Controller& self) { return self.current().effect<Anneal>().start.has_value(); },
          "Whether an anneal has begun.")
      .property(
          "events", [](const Controller& self) { return to_python(self.events()); },
          "Up to 10,000 events, oldest first. Those that changed nothing are dropped first.")
      .def("observe", &observe, "metric"_a, "value"_a,
           "observe(self, /, metric, value)\n--\n\nFeed the rules on `metric`; return the rate.")
      .def(
          "apply",
          [](Controller& self, py::handle action) {
            const Action given = to_action(action, "apply: action");
            self.apply(given);
            return after_recording(self, given);
          },
          "action"_a, "apply(self, /, action)\n--\n\nPerform an action by hand; return the rate.")
      .def(
          "pin",
          [](Controller& self, py::handle rate) {
            const std::optional<double> given = to_optional_number(rate, "pin: rate");
            self.pin(given);
            return after_recording(self, given);
          },
          "rate"_a, "pin(self, /, rate)\n--\n\nHold the rate until `pin(None)`; return the rate.")
      .def("seek", &seek, "step"_a,
           "seek(self, /, step)\n--\n\nMove to `step` without feeding any rule; return the rate.")
      .def(
          "reset",
          [](Controller& self) {
            self.reset();
            after_manual_change(self, true);
          },
          "reset(self, /)\n--\n\nGo back to step 0, with nothing seen or decided.")
      .def(
          "state_dict", [](const Controller& self) { return write_state(self.state()); },
          "state_dict(self, /)\n--\n\nAll the state, as plain builtins with a format version.")
      .loaded_by(
          &load,
          "load_state_dict(self, /, state)\n--\n\n"
          "Restore all of `state`, or raise ValueError and change nothing.\n\n"
          "If it was saved under another schedule or other rules, these win, with a warning.")
      .def(
          "take_rollback", [](Controller& self) { return or_none(self.take_rollback()); },
          "take_rollback(self, /)\n--\n\n"
          "None, or once after each Rollback, the update at which the trouble began: restore\n"
          "weights that were saved while `updates` was below it.")
      .def("__reduce__", &reduce);
  module.attr("__all__").attr("extend")(py::make_tuple("Controller", "Event", "auto"));
}

}  // namespace paceline::bindings
