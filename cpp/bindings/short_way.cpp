// An ordinary update, from a tensor's loss to the rates in parameter groups, which are plain dicts.
// In Python, the checks that nothing is unusual would cost more than the rest of the step.
#include "bindings.hpp"
#include "fast_calls.hpp"
#include "reins.hpp"

namespace paceline::bindings {
namespace {

// They live as long as the process.
PyObject *lr_key, *groups_key, *ndim_key, *is_cpu_key, *requires_grad_key, *item_key, *copy_key;

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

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

bool write_groups(PyObject* optimizers, PyObject* records, double rate) {
  if (!PyList_Check(optimizers) || !PyList_Check(records)) return false;
  Py_ssize_t done = 0;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(optimizers); ++i) {
    const py::object groups = owned(PyObject_GetAttr(item_of(optimizers, i).ptr(), groups_key));
    if (!PyList_Check(groups.ptr())) return false;
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(groups.ptr()); ++k, ++done) {
      if (done >= PyList_GET_SIZE(records) ||
          !write_group(item_of(groups, k).ptr(), item_of(records, done).ptr(), rate)) {
        return false;
      }
    }
  }
  return done == PyList_GET_SIZE(records);
}

PyObject* write_rates(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<3> kSignature{
        "write_rates(optimizers, records, rate)", {"optimizers", "records", "rate"}, 3};
    const auto [optimizers, records, rate] = match(kSignature, args, count, keywords);
    return verdict(PyFloat_CheckExact(rate) &&
                   write_groups(optimizers, records, PyFloat_AS_DOUBLE(rate)));
  });
}

// The fields of a `ShortWay`, in python/paceline/_driver/short_way.py. It is a tuple, and not a
// type of ours, so that the garbage collector sees the optimizers in it.
enum Field : Py_ssize_t {
  kReins,
  kWatchesLoss,
  kSlots,
  kSlotsAreOnCpu,
  kOptimizers,
  kRecords,
  kTensorType,
  kIsGradEnabled,
  kSetGradEnabled,
  kFields
};

bool is_true(PyObject* tensor, PyObject* key) {
  const int truth = PyObject_IsTrue(owned(PyObject_GetAttr(tensor, key)).ptr());
  if (truth < 0) throw py::error_already_set();
  return truth;
}

// `detach` would be one more operation on the device, and a context manager costs more than the
// copy.
void copy_without_graph(PyObject* const* way, PyObject* slot, PyObject* loss) {
  const bool records = is_true(loss, requires_grad_key) &&
                       owned(PyObject_CallNoArgs(way[kIsGradEnabled])).ptr() == Py_True;
  if (records) owned(PyObject_CallOneArg(way[kSetGradEnabled], Py_False));
  const auto restore = [&] {
    if (records) owned(PyObject_CallOneArg(way[kSetGradEnabled], Py_True));
  };
  try {
    owned(PyObject_CallMethodOneArg(slot, copy_key, loss));
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

// Nothing if the loss is unusual, and then no update is made. Otherwise as `Reins::step`.
std::optional<bool> update(PyObject* const* way, const Reins& reins, PyObject* loss, PyObject* by) {
  const bool is_tensor = reinterpret_cast<PyObject*>(Py_TYPE(loss)) == way[kTensorType];
  if (const Py_ssize_t period = PyTuple_GET_SIZE(way[kSlots]); period > 0) {
    if (!is_tensor || is_true(loss, ndim_key) ||
        is_true(loss, is_cpu_key) != (way[kSlotsAreOnCpu] == Py_True)) {
      return {};
    }
    copy_without_graph(way, PyTuple_GET_ITEM(way[kSlots], reins.ticks() % period), loss);
    return reins.defer(by_in(by), period);
  }
  if (loss == Py_None || PyFloat_CheckExact(loss)) {
    return reins.step(loss_in(loss, "loss"), by_in(by));
  }
  if (!is_tensor) return {};
  if (way[kWatchesLoss] != Py_True) return reins.step({}, by_in(by));
  if (!is_true(loss, is_cpu_key) || is_true(loss, ndim_key)) return {};
  const py::object value = owned(PyObject_CallMethodNoArgs(loss, item_key));
  return reins.step(loss_in(value.ptr(), "loss"), by_in(by));
}

PyObject* take_short_way(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<3> kSignature{
        "take_short_way(way, loss, by)", {"way", "loss", "by"}, 3};
    const auto [given, loss, by] = match(kSignature, args, count, keywords);
    if (!PyTuple_Check(given) || PyTuple_GET_SIZE(given) != kFields) return Py_NewRef(Py_None);
    PyObject* const* const way = PySequence_Fast_ITEMS(given);
    const Reins* const reins = Box<Reins>::find(way[kReins]);
    if (!reins || !PyTuple_Check(way[kSlots])) return Py_NewRef(Py_None);
    const std::optional<bool> is_quiet = update(way, *reins, loss, by);
    if (!is_quiet) return Py_NewRef(Py_None);
    return verdict(*is_quiet && write_groups(way[kOptimizers], way[kRecords], (*reins)->rate()));
  });
}

}  // namespace

void bind_short_way(py::module_& module) {
  const auto interned = [](const char* name) {
    return owned(PyUnicode_InternFromString(name)).release().ptr();
  };
  lr_key = interned("lr");
  groups_key = interned("param_groups");
  ndim_key = interned("ndim");
  is_cpu_key = interned("is_cpu");
  requires_grad_key = interned("requires_grad");
  item_key = interned("item");
  copy_key = interned("copy_");
  static PyMethodDef functions[] = {
      fast_method("write_rates", &write_rates,
                  "write_rates(optimizers, records, rate)\n--\n\n"
                  "Write the groups' rates. False, perhaps half done, if any is not as recorded."),
      fast_method("take_short_way", &take_short_way,
                  "take_short_way(way, loss, by)\n--\n\n"
                  "Make an ordinary update, and write the rates. None if nothing was done, and "
                  "False if the update was made and the driver has the rest to do."),
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) < 0) throw py::error_already_set();
}

}  // namespace paceline::bindings
