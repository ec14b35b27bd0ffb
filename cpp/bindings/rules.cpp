#include "arguments.hpp"
#include "bindings.hpp"
#include "kind.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

constexpr const char* kRuleDoc = R"(Rule(detector, action=None, *, metric='loss', cooldown=0)
--

Tells a Controller to perform `action` whenever `detector` fires on the values of `metric`.

After it fires, the detector starts afresh. `Patience` keeps its best value, though, and `Tiered`
its previous one.

A detector that was given no `mode` takes one from the trainer, if that monitors the same metric, or
else from a name that says that higher is better, such as "val_accuracy" or "reward". Any other
metric is minimised. A resumed run keeps the direction that it had.

`Trend` and `Plateau` start afresh whenever the rate rises, as in a warm-up or a restart. Rules that
cut, rewarm or anneal are not fed while a pin, an anneal, a deadline or the search of `auto` holds
the rate. Of the updates that a gradient scaler skips, only `NonFinite` and `Divergence` see the
losses.

Args:
    detector: What to watch for, such as `Plateau()` or `Divergence()`. The rule works on a copy.
    action: What to do, such as `Cut(0.5)` or `Stop()`. With None, the controller only records an
        event.
    metric: The name of the values to watch. "loss" is the training loss, which the controller's
        `advance` takes. Any other metric is given to its `observe`.
    cooldown: How many values are not counted after the detector fires, except towards the best
        value of `Patience`.

Example:
    >>> controller = Controller(0.1, Rule(Patience(1), Cut(0.5), metric="val_loss"))
    >>> [controller.observe("val_loss", value) for value in (2.0, 1.0, 1.5)]
    [0.1, 0.1, 0.05])";

template <class... Each>
const Detector& to_detector(py::handle object, Kinds<Each...> kinds) {
  const Detector* found = nullptr;
  ((found = found ? found : Box<Each>::find(object)), ...);
  if (!found) refuse_type("Rule: detector", any_of(kinds), object);
  return *found;
}

template <class... Each>
py::object copy_of(const Detector& detector, Kinds<Each...>) {
  py::object copy;
  const auto copy_if = [&](const auto* same) {
    if (same) copy = py::cast(*same);
  };
  (copy_if(dynamic_cast<const Each*>(&detector)), ...);
  return copy;
}

template <class... Each>
std::optional<Action> find_action(py::handle object, Kinds<Each...>) {
  std::optional<Action> found;
  ((Box<Each>::find(object) ? void(found = *Box<Each>::find(object)) : void()), ...);
  return found;
}

template <class... Each>
void bind_actions(py::module_& module, Kinds<Each...>) {
  (KindType<Each>(module).compared_by_text(), ...);
}

Rule make_rule(py::handle detector, py::handle action, py::handle metric, py::handle cooldown) {
  std::optional<Action> chosen;
  if (!action.is_none()) chosen = to_action(action, "Rule: action");
  std::string name = to_text(metric, "Rule: metric");
  const std::int64_t uncounted = to_whole(cooldown, "Rule: cooldown");
  return Rule(to_detector(detector, Detectors{}), chosen, std::move(name), uncounted);
}

}  // namespace

Action to_action(py::handle object, std::string_view what) {
  const std::optional<Action> found = find_action(object, Actions{});
  if (!found) refuse_type(what, any_of(Actions{}, "(...)"), object);
  return *found;
}

void bind_rules(py::module_& module) {
  bind_actions(module, Actions{});
  BoxType<Rule>(module, "Rule", kRuleDoc)
      .constructor(&make_rule, "detector"_a, "action"_a = py::none(), py::kw_only(),
                   "metric"_a = "loss", "cooldown"_a = 0)
      .compared_by_text()
      .pickled_by({"detector", "action", "metric", "cooldown"})
      .property(
          "detector", [](const Rule& self) { return copy_of(self.detector(), Detectors{}); },
          "A copy of the rule's detector, with what it has seen so far.")
      .property(
          "action",
          [](const Rule& self) -> py::object {
            if (!self.action()) return py::none();
            return std::visit([](const auto& action) { return py::cast(action); }, *self.action());
          },
          "The action that is performed when the detector fires, or None.")
      .property("metric", &Rule::metric, "The name of the metric that the detector is fed.")
      .property("cooldown", &Rule::cooldown,
                "How many values are not counted after the detector fires.");
  module.attr("__all__").attr("append")("Rule");
}

}  // namespace paceline::bindings
