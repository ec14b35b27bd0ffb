// What the binding files offer each other.
#pragma once

#include "convert.hpp"

namespace paceline::bindings {

// The most values that all the rules of a controller may remember, which is about 1 GB.
inline constexpr std::size_t kMaxValuesHeld = 30'000'000;

void bind_schedules(py::module_& module);
void bind_detectors(py::module_& module);
void bind_counts(py::module_& module);
void bind_rules(py::module_& module);
void bind_controller(py::module_& module);
void bind_controller_handle(py::module_& module);
void bind_rate_writer(py::module_& module);
void bind_stepper(py::module_& module);

Action to_action(py::handle object, std::string_view what);
py::list to_python(const std::vector<Event>& events);
py::object tuned_of(const Controller& controller);  // None unless `tune` made it.

// Reading throws ValueError for anything but plain builtins of a bounded size.
py::dict write_state(const Value& state);
Value read_state(py::handle state);

}  // namespace paceline::bindings
