// Writing a rate into parameter groups, which are plain dicts. In Python, the checks that nothing
// else has touched them would cost more than the rest of a step.
#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

PyObject *lr_key, *groups_key;  // They live as long as the process.

// A record starts [group, ratio, the rate last written].
bool write_group(PyObject* group, PyObject* record, double rate) {
  if (!PyList_Check(record) || PyList_GET_SIZE(record) < 3) return false;
  PyObject* const* const fields = PySequence_Fast_ITEMS(record);
  if (fields[0] != group || !PyDict_CheckExact(group) || !PyFloat_CheckExact(fields[1]) ||
      !PyFloat_CheckExact(fields[2])) {
    return false;
  }
  const double value = rate * PyFloat_AS_DOUBLE(fields[1]);
  const auto written = py::reinterpret_borrow<py::object>(fields[2]);
  if (PyDict_GetItem(group, lr_key) != written.ptr()) return false;
  if (value == PyFloat_AS_DOUBLE(written.ptr())) return true;
  py::float_ number(value);
  if (PyDict_SetItem(group, lr_key, number.ptr()) < 0 ||
      PyList_SetItem(record, 2, number.release().ptr()) < 0) {
    throw py::error_already_set();
  }
  return true;
}

py::object item_of(py::handle list, Py_ssize_t index) {
  return py::reinterpret_borrow<py::object>(PyList_GET_ITEM(list.ptr(), index));
}

PyObject* write_rates(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<3> kSignature{
        "write_rates(optimizers, records, rate)", {"optimizers", "records", "rate"}, 3};
    const auto [optimizers, records, rate] = match(kSignature, args, count, keywords);
    if (!PyList_Check(optimizers) || !PyList_Check(records) || !PyFloat_CheckExact(rate)) {
      return verdict(false);
    }
    Py_ssize_t done = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(optimizers); ++i) {
      const auto groups = py::reinterpret_steal<py::object>(
          PyObject_GetAttr(item_of(optimizers, i).ptr(), groups_key));
      if (!groups) throw py::error_already_set();
      if (!PyList_Check(groups.ptr())) return verdict(false);
      for (Py_ssize_t k = 0; k < PyList_GET_SIZE(groups.ptr()); ++k, ++done) {
        if (done >= PyList_GET_SIZE(records) ||
            !write_group(item_of(groups, k).ptr(), item_of(records, done).ptr(),
                         PyFloat_AS_DOUBLE(rate))) {
          return verdict(false);
        }
      }
    }
    return verdict(done == PyList_GET_SIZE(records));
  });
}

}  // namespace

void bind_groups(py::module_& module) {
  lr_key = PyUnicode_InternFromString("lr");
  groups_key = PyUnicode_InternFromString("param_groups");
  static PyMethodDef functions[] = {
      fast_method("write_rates", &write_rates,
                  "write_rates(optimizers, records, rate)\n--\n\n"
                  "Write the groups' rates. False, perhaps half done, if any is not as recorded."),
      {}};
  if (!lr_key || !groups_key || PyModule_AddFunctions(module.ptr(), functions) < 0) {
    throw py::error_already_set();
  }
}

}  // namespace paceline::bindings
