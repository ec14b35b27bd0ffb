// For the entry points that run on every training step. pybind11's dispatcher costs more than the
// work that they do, so they use CPython's calling conventions directly.
#pragma once

#include <algorithm>
#include <array>

#include "convert.hpp"
#include "inlining.hpp"

namespace paceline::bindings {

template <std::size_t N>
using Arguments = std::array<PyObject*, N>;

template <std::size_t N>
struct Signature {
  const char* text;
  std::array<const char*, N> names;
  std::size_t required;  // The others default to null.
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
  for (std::size_t i = 0; i < N; ++i) bound[i] = i < count ? args[i] : nullptr;
  return bound;
}

inline PyObject* verdict(bool value) { return Py_NewRef(value ? Py_True : Py_False); }

inline std::optional<double> loss_in(PyObject* given, std::string_view what) {
  return given ? to_optional_number(given, what) : std::nullopt;
}

// The value of an exact int, unless it is huge.
inline std::optional<std::int64_t> whole_in(PyObject* number) {
  int overflow;
  const long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
  return overflow ? std::nullopt : std::optional<std::int64_t>(value);
}

inline std::int64_t by_in(PyObject* given) {
  if (!given) return 1;
  const auto by = PyLong_CheckExact(given) ? whole_in(given) : std::nullopt;
  return by ? *by : to_whole(given, "by");
}

// Takes the new reference that a function of the C API returned, or throws its error.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An attribute's name, which lives as long as the process. A name that is built anew for each
// lookup always misses CPython's type cache, which then keeps it in place of a useful entry.
inline PyObject* interned(const char* name) {
  return owned(PyUnicode_InternFromString(name)).release().ptr();
}

template <class Function>
PyMethodDef fast_method(const char* name, Function* function, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace paceline::bindings
