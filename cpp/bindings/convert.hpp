// Python objects to C++ values. `what` names the argument in errors: TypeError for the wrong type,
// ValueError for the wrong value.
//
// Any of these may run Python code, and so let another thread in. Convert first, and only then
// touch a detector or a controller; copy out of one before building Python objects.
#pragma once

#include <pybind11/numpy.h>

#include <optional>

#include "box.hpp"

namespace paceline::bindings {

[[noreturn]] void refuse_type(std::string_view what, std::string_view expected, py::handle got);

double to_any_number(py::handle object, std::string_view what);

inline double to_number(py::handle object, std::string_view what) {
  return PyFloat_CheckExact(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr())
                                          : to_any_number(object, what);
}

inline std::optional<double> to_optional_number(py::handle object, std::string_view what) {
  return object.is_none() ? std::nullopt : std::optional(to_number(object, what));
}

std::int64_t to_whole(py::handle object, std::string_view what);  // 1e3 is as good as 1000.
bool to_flag(py::handle object, std::string_view what);
std::string to_text(py::handle object, std::string_view what);

bool is_number(py::handle object);
Schedule to_schedule(py::handle object, std::string_view what);  // A schedule or a number.

// The items of any iterable but text. Refuses more than `most` without reading them all.
std::vector<py::object> to_items(py::handle object, std::string_view what, std::size_t most);

// The items of one that must have `size` of them; `form` reads "(step, value)".
std::vector<py::object> to_fields(py::handle object, std::string_view what, std::string_view form,
                                  std::size_t size);

// numpy.asarray(object), which must have a real dtype.
py::array to_real_array(py::handle object, std::string_view what);

// A list, a one-dimensional array or any other iterable of numbers.
std::vector<double> to_series(py::handle object, std::string_view what);

template <class T>
py::object or_none(const std::optional<T>& value) {
  return value ? py::cast(*value) : py::none();
}

// Lets Ctrl-C through. A long loop calls it every kBetweenSignals values.
inline constexpr std::size_t kBetweenSignals = 16'384;
void check_signals();

void warn(const std::string& message);

}  // namespace paceline::bindings
