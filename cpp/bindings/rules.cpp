#include "bindings.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

template <class... Kinds>
struct DetectorKinds {
  static const Detector& from(py::handle object) {
    const Detector* found = nullptr;
    ((found = found ? found : Box<Kinds>::find(object)), ...);
    if (!found)
      refuse_type("Rule: detector", "a Trend, Patience, LastK, Tiered or NonFinite", object);
    return *found;
  }

  static py::object copy_of(const Detector& detector) {
    py::object copy;
    const auto copy_if = [&](const auto* same) {
      if (same) copy = py::cast(*same);
    };
    (copy_if(dynamic_cast<const Kinds*>(&detector)), ...);
    return copy;
  }
};

using Detectors = DetectorKinds<Trend, Patience, LastK, Tiered, NonFinite>;

void bind_actions(py::module_& module) {
  BoxType<Cut>(module, "Cut", R"(Cut(factor, *, floor=0.0, stop_at_floor=False)
--

Multiply the schedule by `factor` from now on.

The rate is max(scheduled * scale, min(floor, scheduled)), so a floor limits cuts and never lifts a
warm-up. With `stop_at_floor`, a cut that finds the rate at its floor stops the run.)")
      .constructor(
          [](py::handle factor, py::handle floor, py::handle stop_at_floor) {
            return Cut{to_number(factor, "Cut: factor"), to_number(floor, "Cut: floor"),
                       to_flag(stop_at_floor, "Cut: stop_at_floor")};
          },
          "factor"_a, py::kw_only(), "floor"_a = 0.0, "stop_at_floor"_a = false)
      .compared_by_text()
      .pickled_by({"factor", "floor", "stop_at_floor"})
      .property("factor", &Cut::factor)
      .property("floor", &Cut::floor)
      .property("stop_at_floor", &Cut::stop_at_floor);

  BoxType<Anneal>(module, "Anneal", R"(Anneal(steps, shape='linear')
--

Take the current rate to 0 over `steps`, and then stop the run: a WSD cooldown on demand.)")
      .constructor(
          [](py::handle steps, py::handle shape) {
            return Anneal{to_whole(steps, "Anneal: steps"),
                          shape_named(to_text(shape, "Anneal: shape"), "Anneal: shape")};
          },
          "steps"_a, "shape"_a = "linear")
      .compared_by_text()
      .pickled_by({"steps", "shape"})
      .property("steps", &Anneal::steps)
      .property("shape", [](const Anneal& self) { return name_of(self.shape()); });

  BoxType<Stop>(module, "Stop", "Stop()\n--\n\nSet the controller's `stopped`.")
      .constructor([] { return Stop{}; })
      .compared_by_text()
      .pickled_by({});
}

Rule make_rule(py::handle detector, py::handle action, py::handle metric, py::handle cooldown) {
  std::optional<Action> chosen;
  if (!action.is_none()) chosen = to_action(action, "Rule: action");
  std::string name = to_text(metric, "Rule: metric");
  const std::int64_t uncounted = to_whole(cooldown, "Rule: cooldown");
  return Rule(Detectors::from(detector), chosen, std::move(name), uncounted);
}

}  // namespace

Action to_action(py::handle object, std::string_view what) {
  if (const Cut* cut = Box<Cut>::find(object)) return *cut;
  if (const Anneal* anneal = Box<Anneal>::find(object)) return *anneal;
  if (!Box<Stop>::find(object)) refuse_type(what, "a Cut(...), an Anneal(...) or a Stop()", object);
  return Stop{};
}

void bind_rules(py::module_& module) {
  bind_actions(module);
  BoxType<Rule>(module, "Rule", R"(Rule(detector, action=None, *, metric='loss', cooldown=0)
--

When `detector` fires on `metric`, do `action`; with none, only record an event.

The detector then starts afresh, and the next `cooldown` values are not counted.)")
      .constructor(&make_rule, "detector"_a, "action"_a = py::none(), py::kw_only(),
                   "metric"_a = "loss", "cooldown"_a = 0)
      .compared_by_text()
      .pickled_by({"detector", "action", "metric", "cooldown"})
      .property(
          "detector", [](const Rule& self) { return Detectors::copy_of(self.detector()); },
          "A copy of the rule's detector.")
      .property("action",
                [](const Rule& self) -> py::object {
                  if (!self.action()) return py::none();
                  return std::visit([](const auto& action) { return py::cast(action); },
                                    *self.action());
                })
      .property("metric", &Rule::metric)
      .property("cooldown", &Rule::cooldown);
}

}  // namespace paceline::bindings
