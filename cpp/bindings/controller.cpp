#include <algorithm>

#include "arguments.hpp"
#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

constexpr const char* kControllerDoc = R"(Controller(schedule, *rules)
--

Gives the learning rate of each update, from a schedule and from rules that watch the run.

It holds all of the run's state. Read `rate` before an update, and call `advance` with the loss
after it, or give the controller to a framework's `Scheduler`, which does both.

Args:
    schedule: A `Schedule`, a schedule's text, or a number for a constant rate. It may also be a
        Controller that has not started, and the result is then a copy of that one with more rules.
        The plan of one of `tune`'s trials is given back as it is, so that no rule can rescue it.
    *rules: Up to 1,000 of `Rule(detector, action)`, whose windows may hold 30,000,000 values in
        all. The controller works on copies of them.

Example:
    >>> controller = Controller(0.1, Rule(Patience(2), Cut(0.5)))
    >>> [controller.advance(loss) for loss in (1.0, 1.0, 1.0)]
    [0.1, 0.1, 0.05])";

constexpr const char* kAutoDoc = R"(auto(steps=None, *rules, ceiling=None)
--

Make a Controller that finds its own peak learning rate, from the training loss alone.

The rate climbs from a tiny value until the loss stops falling, is held at the peak that this shows,
and then decays to 0. An event of the kind "peak" has the rate that was found as its value. If the
run is too short for a search, or its loss never falls, a warning says what is done instead:

- With under 200 losses, or losses that come over a tenth of the run late, the peak is 1e-4.
- If three losses in a row are non-finite, and again at a quarter of that rate, the peak is a third
  of the rate that failed, or less. Only a `Rollback` mends lost weights.
- If the loss is still clearly falling at 60% of the run, the decay starts from the rate so far.
- If the loss never falls, a `Scheduler` that can restore weights restores the first ones, and goes
  on at the optimizer's own rate. One that cannot climbs no higher than that rate, and stays there.
- In a loop with no `Scheduler`, such a run stops, and `take_rollback()` returns 0. Until then the
  rate goes up to 1e-4, or to 0.1 if the loss is steady, or to 10 with a `Rollback` rule. That can
  harm a converged model, so restore its first weights when asked, or give a `ceiling`.

A resumed run uses the same rates, and keeps its peak if it is given more `steps`. After a rollback
in the climb, the search goes on with the restored weights. From a GPU, a `Scheduler` fetches the
losses at least 200 times in the run unless `sync_every` is set. Later losses make the search worse.

Where it fails:

- The bottom of a climb lies up to three times from the best peak, on either side. It is often too
  high in short fine-tuning and under Lion, whose harm shows only later, and too low under SGD.
- The search takes 15% to 35% of a short run, which a run that is far from converged pays for.
- A pause before a later drop, corrupt batches, or a loss that steps down by itself in the climb can
  give a peak that is far too low.
- It cannot see overfitting. With no `steps`, it goes on for as long as the training loss falls.

Args:
    steps: The length of the run, in updates or in tokens. The decay begins at 60% of it, and ends
        at `steps`. With None, the peak is held until `Plateau` fires. The run then cools down for
        half as many steps as it has taken, and stops.
    *rules: Rules to add, as for any Controller.
    ceiling: A rate that is never passed. It becomes the peak if the loss still falls there. It
        replaces the limits above, so the climb may reach it even if the loss never falls and the
        weights cannot be restored.

Example:
    >>> auto(10_000).rate
    1e-07
    >>> auto(10_000, Rule(Divergence(), Rollback()), ceiling=0.1)
    auto(10000, Rule(Divergence(), Rollback()), ceiling=0.1))";

constexpr const char* kEventDoc =
    R"(A record of something that a Controller decided or noticed, as its `events` lists them.

Args:
    step: The first step that uses `new_rate`.
    kind: For an action, "cut", "anneal", "rewarm", "rollback" or "stop". Otherwise "pin", "scale",
        "deadline", "peak", "nonfinite" for the first of a run of such losses, "shift" for a rise
        that the guard has found to be no harm, or "plateau" for a rule that fired and changed
        nothing.
    metric: The name of the metric that caused it, or None if none did.
    value: That metric's value. For "pin", "scale" and "peak", it is the pinned rate, the factor
        and the peak rate. It is None if there is no such number.
    old_rate: The learning rate before the event.
    new_rate: The learning rate after the event.

Example:
    >>> controller = Controller(0.1)
    >>> _ = controller.apply(Cut(0.5))
    >>> controller.events
    [Event(step=0, kind='cut', metric=None, value=None, old_rate=0.1, new_rate=0.05)])";

constexpr const char* kAdvanceDoc = R"(advance($self, /, loss=None, *, by=1)
--

Record that one update is done, and feed its loss to the rules that watch "loss".

Args:
    loss: The training loss of that update. With None, no rule is fed.
    by: How far `step` moves. For a schedule that counts tokens, give the tokens of the batch.

Returns:
    The rate for the next update.)";

constexpr const char* kObserveDoc = R"(observe(self, /, metric, value)
--

Feed a value to the rules that watch `metric`. The step does not move.

Args:
    metric: The name that the rules were given, such as "val_loss". If no rule has it, this warns.
    value: The metric's latest value.

Returns:
    The rate for the next update.)";

constexpr const char* kApplyDoc = R"(apply(self, /, action)
--

Perform an action now, as a rule does when its detector fires.

Args:
    action: A `Cut`, an `Anneal`, a `Rewarm`, a `Rollback` or a `Stop`.

Returns:
    The rate for the next update.)";

constexpr const char* kPinDoc = R"(pin(self, /, rate)
--

Hold the learning rate at one value, while the schedule's steps go on.

Rules that cut, rewarm or anneal are not fed while the rate is pinned. An anneal overrides the pin.

Args:
    rate: The rate to hold, or None to go back to the plan's rate.

Returns:
    The rate for the next update.)";

constexpr const char* kSeekDoc = R"(seek(self, /, step)
--

Move to another step of the schedule, without feeding any rule or changing `updates`.

Args:
    step: The step of the next update. It may be before the current step.

Returns:
    The rate for the next update.)";

constexpr const char* kLoadControllerDoc = R"(load_state_dict(self, /, state)
--

Resume a run from its saved state, or raise ValueError and change nothing.

Args:
    state: What `state_dict` returned. If it was saved under another schedule or other rules, this
        controller keeps its own, with a warning. The step, the cuts and any pin carry over.)";

constexpr const char* kTakeRollbackDoc = R"(take_rollback(self, /)
--

Ask whether the weights must be restored. A loop of your own calls this after each update.

Returns:
    None, or once after each `Rollback`, the update at which the trouble began. Restore weights
    that were saved while `updates` was below that number.)";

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

Controller copy_with_rules(const Controller& base, const py::args& rules) {
  std::vector<Rule> all = to_rules(copies_of_rules(base) + rules);
  if (base.ticks() > 0 || base.step() > 0 || !base.events().empty()) {
    refuse("Controller: a plan that rules are added to", "be unstarted", base.text());
  }
  Controller copy = base.search() ? Controller(*base.search(), std::move(all))
                                  : Controller(base.schedule(), std::move(all));
  // A later stop is the one action that leaves no event.
  if (const auto due = base.current().effect<Stop>().due) {
    copy.apply(Stop(*due));
    copy.host.manual_changes = base.host.manual_changes;
  }
  copy.host.tuned = base.host.tuned;
  return copy;
}

// An attribute of the `Tuned` in python/paceline/_driver/tuned.py, or None if there is none.
py::object tuned_attribute(const Controller& controller, const char* name) {
  return py::getattr(tuned_of(controller), name, py::none());
}

py::object make_controller(py::handle schedule, const py::args& rules) {
  const Controller* const base = Box<Controller>::find(schedule);
  if (!base) return Box<Controller>::make(Controller(to_plans_schedule(schedule), to_rules(rules)));
  if (py::bool_(tuned_attribute(*base, "is_trial"))) {
    to_rules(rules);  // A bad rule is refused now, and not after the last trial.
    return py::reinterpret_borrow<py::object>(schedule);
  }
  return Box<Controller>::make(copy_with_rules(*base, rules));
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

PyMethodDef controller_methods[] = {fast_method("advance", &advance, kAdvanceDoc), {}};

const Controller& held_by(PyObject* self) { return Box<Controller>::of(self); }

PyGetSetDef controller_getters[] = {
    {"rate", [](PyObject* self, void*) { return PyFloat_FromDouble(held_by(self).rate()); },
     nullptr, "The learning rate for the next update.", nullptr},
    {"step", [](PyObject* self, void*) { return PyLong_FromLongLong(held_by(self).step()); },
     nullptr, "The step of the schedule at which the next update is.", nullptr},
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

void bind_event(py::module_& module) {
  const std::pair<const char*, const char*> fields[] = {
      {"step", "The first step that uses `new_rate`."},
      {"kind", "What happened, such as \"cut\" or \"rollback\"."},
      {"metric", "The name of the metric that caused it, or None."},
      {"value", "The number that goes with it, or None."},
      {"old_rate", "The learning rate before it."},
      {"new_rate", "The learning rate after it."}};
  py::list names;
  for (const auto& [name, doc] : fields) names.append(name);
  const py::object namedtuple = py::module_::import("collections").attr("namedtuple");
  event_type = namedtuple("Event", names, "module"_a = "paceline").release();
  event_type.attr("__doc__") = kEventDoc;
  for (const auto& [name, doc] : fields) event_type.attr(name).attr("__doc__") = doc;
  module.attr("Event") = event_type;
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
  module.def("auto", &make_search, "steps"_a = py::none(), "ceiling"_a = py::none(), kAutoDoc);
  bind_event(module);

  BoxType<Controller>(module, "Controller", kControllerDoc,
                      {{Py_tp_methods, controller_methods}, {Py_tp_getset, controller_getters}})
      .constructor(&make_controller, "schedule"_a)
      .property("schedule", &Controller::schedule,
                "The schedule, without the effects of any action. Under `auto`, it changes as the "
                "search goes on.")
      .property("rules", &copies_of_rules,
                "Copies of the rules, with what their detectors have seen so far.")
      .property(
          "metrics", &metrics_of,
          "The names of the metrics that the rules watch. Under `auto`, \"loss\" is always one.")
      .property(
          "total", [](const Controller& self) { return tuned_attribute(self, "total"); },
          "In a plan that `tune` made, the updates of the trial or of the whole run. Otherwise "
          "None.")
      .property(
          "scale", [](const Controller& self) { return self.current().effect<Cut>().scale; },
          "The product of the factors by which cuts and rollbacks have lowered the rate.")
      .property(
          "pinned", [](const Controller& self) { return or_none(self.current().pinned()); },
          "The rate that is pinned, or None if none is.")
      .property(
          "annealing",
          [](const Controller& self) { return self.current().effect<Anneal>().start.has_value(); },
          "Whether an anneal has begun.")
      .property(
          "events", [](const Controller& self) { return to_python(self.events()); },
          "A list of the events so far, oldest first. It keeps 10,000, and those that changed "
          "nothing are dropped first.")
      .def("observe", &observe, "metric"_a, "value"_a, kObserveDoc)
      .def(
          "apply",
          [](Controller& self, py::handle action) {
            const Action given = to_action(action, "apply: action");
            self.apply(given);
            return after_recording(self, given);
          },
          "action"_a, kApplyDoc)
      .def(
          "pin",
          [](Controller& self, py::handle rate) {
            const std::optional<double> given = to_optional_number(rate, "pin: rate");
            self.pin(given);
            return after_recording(self, given);
          },
          "rate"_a, kPinDoc)
      .def("seek", &seek, "step"_a, kSeekDoc)
      .def(
          "reset",
          [](Controller& self) {
            self.reset();
            after_manual_change(self, true);
          },
          "reset(self, /)\n--\n\nGo back to step 0, and forget every value, action and event.")
      .def(
          "state_dict", [](const Controller& self) { return write_state(self.state()); },
          "state_dict(self, /)\n--\n\nReturn all of the run's state for a checkpoint, as plain "
          "builtins with a format version.")
      .loaded_by(&load, kLoadControllerDoc)
      .def(
          "take_rollback", [](Controller& self) { return or_none(self.take_rollback()); },
          kTakeRollbackDoc)
      .def("__reduce__", &reduce);
  module.attr("__all__").attr("extend")(py::make_tuple("Controller", "Event", "auto"));
}

}  // namespace paceline::bindings
