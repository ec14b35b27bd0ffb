// The entry points that run on every training step. pybind11's dispatcher costs more than the work
// that they do, so they use CPython's calling conventions directly.
#include <algorithm>
#include <array>

#include "bindings.hpp"
#include "inlining.hpp"

namespace paceline::bindings {
namespace {

template <std::size_t N>
using Arguments = std::array<PyObject*, N>;

template <std::size_t N>
struct Signature {
  const char* text;
  std::array<const char*, N> names;
  std::size_t required;  // The others default to None.
};

template <std::size_t N>
PACELINE_NOINLINE Arguments<N> match_names(const Signature<N>& signature, PyObject* const* args,
                                           std::size_t count, PyObject* keywords) {
  const auto mismatch = [&] { return py::type_error(std::string("expected ") + signature.text); };
  if (count > N) throw mismatch();
  Arguments<N> bound{};
  std::copy_n(args, count, bound.begin());
  for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
    PyObject* const keyword = PyTuple_GET_ITEM(keywords, k);
    std::size_t i = 0;
    while (i < N && !(PyUnicode_Check(keyword) &&
                      PyUnicode_CompareWithASCIIString(keyword, signature.names[i]) == 0)) {
      ++i;
    }
    if (i == N || bound[i]) throw mismatch();
    bound[i] = (args + count)[k];
  }
  for (std::size_t i = 0; i < N; ++i) {
    if (!bound[i] && i < signature.required) throw mismatch();
    if (!bound[i]) bound[i] = Py_None;
  }
  return bound;
}

// Borrowed references to the arguments, in the signature's order.
template <std::size_t N>
inline Arguments<N> match(const Signature<N>& signature, PyObject* const* args, Py_ssize_t given,
                          PyObject* keywords) {
  const auto count = static_cast<std::size_t>(given);
  if (keywords || count > N || count < signature.required) {
    return match_names(signature, args, count, keywords);
  }
  Arguments<N> bound;
  for (std::size_t i = 0; i < N; ++i) bound[i] = i < count ? args[i] : Py_None;
  return bound;
}

PyObject* verdict(bool value) { return Py_NewRef(value ? Py_True : Py_False); }

template <class D>
PyObject* update(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    if constexpr (std::is_same_v<D, Tiered>) {
      static constexpr Signature<2> kSignature{"update(value, rate)", {"value", "rate"}, 2};
      const auto bound = match(kSignature, args, count, keywords);
      const double value = to_number(bound[0], "update: value");
      return verdict(Box<D>::of(self).update(value, to_number(bound[1], "update: rate")));
    } else {
      static constexpr Signature<1> kSignature{"update(value)", {"value"}, 1};
      const double value = to_number(match(kSignature, args, count, keywords)[0], "update: value");
      return verdict(Box<D>::of(self).update(value));
    }
  });
}

PyObject* advance(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<1> kSignature{"advance(loss=None)", {"loss"}, 0};
    PyObject* const given = match(kSignature, args, count, keywords)[0];
    const std::optional<double> loss = to_optional_number(given, "advance: loss");
    return PyFloat_FromDouble(Box<Controller>::of(self).advance(loss));
  });
}

PyObject* advance_ahead(PyObject* self, PyObject*) {
  return guarded([&] { return PyFloat_FromDouble(Box<Controller>::of(self).advance_ahead()); });
}

template <class Function>
PyMethodDef fast_method(const char* name, Function* function, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace

PyObject* schedule_call(PyObject* self, PyObject* const* args, std::size_t count, PyObject* names) {
  return guarded([&] {
    static constexpr Signature<1> kSignature{"schedule(step)", {"step"}, 1};
    PyObject* const step = match(kSignature, args, PyVectorcall_NARGS(count), names)[0];
    const Schedule& schedule = Box<Schedule>::of(self);
    if (PyLong_CheckExact(step)) {
      int overflow;
      const long long whole = PyLong_AsLongLongAndOverflow(step, &overflow);
      if (!overflow) return PyFloat_FromDouble(schedule(static_cast<double>(whole)));
    } else if (PyFloat_CheckExact(step)) {
      return PyFloat_FromDouble(schedule(PyFloat_AS_DOUBLE(step)));
    }
    return call_schedule(schedule, step).release().ptr();
  });
}

template <class D>
PyMethodDef* detector_methods() {
  static PyMethodDef methods[] = {
      fast_method("update", &update<D>,
                  std::is_same_v<D, Tiered>
                      ? "update($self, /, value, rate)\n--\n\n"
                        "Take the next value and the current rate; say whether some tier holds."
                      : "update($self, /, value)\n--\n\n"
                        "Take the next value, and say whether the detector's condition holds."),
      {}};
  return methods;
}

template PyMethodDef* detector_methods<Trend>();
template PyMethodDef* detector_methods<Patience>();
template PyMethodDef* detector_methods<LastK>();
template PyMethodDef* detector_methods<Tiered>();
template PyMethodDef* detector_methods<NonFinite>();

PyMethodDef* controller_methods() {
  static PyMethodDef methods[] = {
      fast_method("advance", &advance,
                  "advance($self, /, loss=None)\n--\n\n"
                  "One update is done: feed the rules on the loss, and return the next rate."),
      {"_advance_ahead", &advance_ahead, METH_NOARGS, nullptr},
      {}};
  return methods;
}

PyGetSetDef* controller_getters() {
  using Self = Box<Controller>;
  static PyGetSetDef getters[] = {
      {"rate", [](PyObject* self, void*) { return PyFloat_FromDouble(Self::of(self).rate()); },
       nullptr, "The rate for update number `step`.", nullptr},
      {"step", [](PyObject* self, void*) { return PyLong_FromLongLong(Self::of(self).step()); },
       nullptr, "How many updates are done.", nullptr},
      {"stopped", [](PyObject* self, void*) { return verdict(Self::of(self).stopped()); }, nullptr,
       "Whether the run has been told to stop.", nullptr},
      {"_events_recorded",
       [](PyObject* self, void*) {
         return PyLong_FromUnsignedLongLong(Self::of(self).events_recorded());
       },
       nullptr, nullptr, nullptr},
      {}};
  return getters;
}

}  // namespace paceline::bindings
