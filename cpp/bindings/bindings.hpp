// What the binding files offer each other.
#pragma once

#include "convert.hpp"

namespace paceline::bindings {

// The most values that all the rules of a controller may remember, which is about 1 GB.
inline constexpr std::size_t kMaxValuesHeld = 30'000'000;

void bind_schedules(py::module_& module);
void bind_detectors(py::module_& module);
void bind_rules(py::module_& module);
void bind_controller(py::module_& module);

// schedule(argument), for anything but a plain int or float.
py::object call_schedule(const Schedule& schedule, py::handle argument);

Action to_action(py::handle object, std::string_view what);

// fast_calls.cpp: the entry points that run on every step.
PyObject* schedule_call(PyObject* self, PyObject* const* args, std::size_t count, PyObject* names);
template <class D>
PyMethodDef* detector_methods();
PyMethodDef* controller_methods();
PyGetSetDef* controller_getters();

// state_dict.cpp: the stored format. Reading throws ValueError for anything else.
py::dict write_state(const std::string& detector, const DetectorState& state);
DetectorState read_detector_state(py::handle state, const std::string& detector);
py::dict write_state(const ControllerState& state);
ControllerState read_controller_state(py::handle state);

}  // namespace paceline::bindings
