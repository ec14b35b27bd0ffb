#include "convert.hpp"

#include <cmath>

#include "arguments.hpp"

namespace paceline::bindings {
namespace {

constexpr std::size_t kMaxSeries = 100'000'000;

bool is_text(py::handle object) {
  return PyUnicode_Check(object.ptr()) || PyBytes_Check(object.ptr()) ||
         PyByteArray_Check(object.ptr());
}

void check_length(std::string_view what, std::size_t length, std::size_t most) {
  if (length > most) refuse(what, "hold at most " + std::to_string(most) + " items", "more");
}

template <class Take>
void for_each_item(py::handle object, std::string_view what, std::size_t most, Take take) {
  if (is_text(object) || !py::isinstance<py::iterable>(object)) refuse_type(what, "a list", object);
  const Py_ssize_t hint = PyObject_LengthHint(object.ptr(), 0);
  if (hint < 0 && !PyErr_ExceptionMatches(PyExc_OverflowError)) throw py::error_already_set();
  PyErr_Clear();
  check_length(what, static_cast<std::size_t>(hint), most);
  std::size_t length = 0;
  for (const py::handle item : object) {
    check_length(what, ++length, most);
    if (length % kBetweenSignals == 0) check_signals();
    take(py::reinterpret_borrow<py::object>(item));
  }
}

}  // namespace

void refuse_type(std::string_view what, std::string_view expected, py::handle got) {
  throw py::type_error(std::string(what) + " must be " + std::string(expected) + ", got " +
                       excerpt(Py_TYPE(got.ptr())->tp_name, 100));
}

bool is_number(py::handle object) {
  const PyNumberMethods* methods = Py_TYPE(object.ptr())->tp_as_number;
  return methods && (methods->nb_float || methods->nb_index) && !is_text(object) &&
         !PyComplex_Check(object.ptr());
}

double to_any_number(py::handle object, std::string_view what) {
  if (!is_number(object)) refuse_type(what, "a number", object);
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred()) {
    if (PyErr_ExceptionMatches(PyExc_OverflowError)) {
      PyErr_Clear();
      refuse(what, "fit in a float", "a larger number");
    }
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw py::error_already_set();
    PyErr_Clear();
    refuse_type(what, "a single number", object);
  }
  return value;
}

std::int64_t to_whole(py::handle object, std::string_view what) {
  double value = to_number(object, what);
  // The parser marks a number that it computed from a name, such as 0.1 * total.
  if (std::floor(value) != value && py::hasattr(object, "rounds_to_whole")) {
    value = std::round(value);
  }
  if (!(std::floor(value) == value)) refuse(what, "be a whole number", value);
  if (std::fabs(value) > 0x1p62) refuse(what, "be within 2^53 of 0", value);
  return PyLong_Check(object.ptr()) ? object.cast<std::int64_t>()
                                    : static_cast<std::int64_t>(value);
}

bool to_flag(py::handle object, std::string_view what) {
  if (!is_number(object)) refuse_type(what, "True or False", object);
  const double value = to_number(object, what);
  if (value != 0 && value != 1) refuse(what, "be True or False", value);
  return value == 1;
}

std::string to_text(py::handle object, std::string_view what) {
  if (!PyUnicode_Check(object.ptr())) refuse_type(what, "a string", object);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (!text) throw py::error_already_set();
  return {text, static_cast<std::size_t>(size)};
}

Schedule to_schedule(py::handle object, std::string_view what) {
  if (const Schedule* schedule = Box<Schedule>::find(object)) return *schedule;
  if (!is_number(object)) {
    refuse_type(what,
                is_text(object) ? "a schedule (paceline.parse reads one from text)"
                                : "a schedule or a number",
                object);
  }
  return checked_finite(what, to_number(object, what));
}

std::vector<py::object> to_items(py::handle object, std::string_view what, std::size_t most) {
  std::vector<py::object> items;
  for_each_item(object, what, most, [&](py::object item) { items.push_back(std::move(item)); });
  return items;
}

std::vector<py::object> to_fields(py::handle object, std::string_view what, std::string_view form,
                                  std::size_t size) {
  if (is_text(object) || !PySequence_Check(object.ptr())) refuse_type(what, form, object);
  const std::size_t length = py::len(object);
  if (length != size) refuse(what, "be " + std::string(form), std::to_string(length) + " items");
  std::vector<py::object> fields;
  for (std::size_t i = 0; i < size; ++i) fields.push_back(object[py::int_(i)]);
  return fields;
}

py::array to_real_array(py::handle object, std::string_view what) {
  const py::module_ numpy = py::module_::import("numpy");
  const py::array array = numpy.attr("asarray")(object);
  // Asking NumPy also admits the real types that other packages add, such as bfloat16.
  if (!py::bool_(numpy.attr("can_cast")(array.dtype(), "float64", "same_kind"))) {
    throw py::type_error(std::string(what) + " must be real numbers, got " +
                         excerpt(Py_TYPE(object.ptr())->tp_name, 100) + " of dtype " +
                         excerpt(std::string(py::str(array.dtype())), 100));
  }
  return array;
}

std::vector<double> to_series(py::handle object, std::string_view what) {
  std::vector<double> series;
  if (PyList_CheckExact(object.ptr()) && PyList_GET_SIZE(object.ptr()) <= 1'000'000) {
    // No Python code runs while only plain floats are read, so the list cannot change meanwhile.
    const auto size = static_cast<std::size_t>(PyList_GET_SIZE(object.ptr()));
    PyObject** const items = PySequence_Fast_ITEMS(object.ptr());
    series.resize(size);
    std::size_t i = 0;
    for (; i < size && PyFloat_CheckExact(items[i]); ++i) series[i] = PyFloat_AS_DOUBLE(items[i]);
    if (i == size) return series;
    series.clear();
  } else if (py::hasattr(object, "__array__")) {
    const py::array array = to_real_array(object, what);
    if (array.ndim() != 1) refuse(what, "have one dimension", std::to_string(array.ndim()));
    const py::ssize_t size = array.size(), stride = kBetweenSignals;
    check_length(what, static_cast<std::size_t>(size), kMaxSeries);
    series.reserve(static_cast<std::size_t>(size));
    for (py::ssize_t done = 0; done < size; done += stride) {
      const py::object part = array[py::slice(done, done + stride, 1)];
      const py::array_t<double> copy = part.attr("astype")("float64");
      series.insert(series.end(), copy.data(), copy.data() + copy.size());
      check_signals();
    }
    return series;
  }
  const std::string item_name = "each value in " + std::string(what);
  for_each_item(object, what, kMaxSeries,
                [&](const py::object& item) { series.push_back(to_number(item, item_name)); });
  return series;
}

void check_signals() {
  if (PyErr_CheckSignals() < 0) throw py::error_already_set();
}

void warn(const std::string& message) {
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) throw py::error_already_set();
}

}  // namespace paceline::bindings
