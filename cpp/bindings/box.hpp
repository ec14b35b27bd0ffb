// Python types that hold a C++ value in place.
//
// py::class_ is not used: its instances can exist without their value (`Trend.__new__(Trend)`), and
// it has no vectorcall slot. A Box is built whole in __new__, and its type is final and immutable.
// pybind11 still wraps every method that is not called once per step.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <new>
#include <string>
#include <type_traits>
#include <vector>

#include "inlining.hpp"
#include "paceline/paceline.hpp"

namespace paceline::bindings {

namespace py = pybind11;

// Turns the C++ exception that is being handled into a Python one. Inlined into a flattened caller,
// pybind11's error code would take minutes to compile.
PACELINE_NOINLINE inline void raise_in_python() noexcept {
  try {
    throw;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

// Calls `body`, for slots that pybind11 does not wrap.
template <class Body>
PyObject* guarded(Body body) noexcept {
  try {
    return body();
  } catch (...) {
    raise_in_python();
    return nullptr;
  }
}

// A T that holds Python objects which may hold it in turn shows them to the garbage collector, by
// `void each_object(visit) const`.
template <class T, class = void>
inline constexpr bool kHoldsObjects = false;
template <class T>
inline constexpr bool kHoldsObjects<T, std::void_t<decltype(&T::each_object)>> = true;

using ObjectVisitor = std::function<void(py::handle)>;

template <class T>
struct Box {
  PyObject base;
  vectorcallfunc call;
  alignas(T) unsigned char storage[sizeof(T)];

  // These three are set once, at import, and live as long as the process.
  static inline PyTypeObject* type = nullptr;
  static inline PyObject* factory = nullptr;
  static inline vectorcallfunc call_slot = nullptr;

  static T& of(PyObject* self) {
    return *std::launder(reinterpret_cast<T*>(reinterpret_cast<Box*>(self)->storage));
  }

  // Null unless `object` holds a T.
  static T* find(py::handle object) {
    return Py_TYPE(object.ptr()) == type ? &of(object.ptr()) : nullptr;
  }

  static py::object make(T value) {
    PyObject* self = type->tp_alloc(type, 0);
    if (!self) throw py::error_already_set();
    reinterpret_cast<Box*>(self)->call = call_slot;
    new (reinterpret_cast<Box*>(self)->storage) T(std::move(value));
    return py::reinterpret_steal<py::object>(self);
  }

  static PyObject* construct(PyTypeObject*, PyObject* args, PyObject* kwargs) {
    return PyObject_Call(factory, args, kwargs);
  }

  static void destroy(PyObject* self) {
    PyTypeObject* const own_type = Py_TYPE(self);
    if constexpr (kHoldsObjects<T>) PyObject_GC_UnTrack(self);
    of(self).~T();
    own_type->tp_free(self);
    Py_DECREF(own_type);
  }

  static int traverse(PyObject* self, visitproc visit, void* argument) {
    int result = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), argument);
    of(self).each_object([&](py::handle object) {
      if (object && result == 0) result = visit(object.ptr(), argument);
    });
    return result;
  }
};

template <class Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

// Creates the type paceline.<name>, and adds methods to it. It is immutable once this is destroyed.
// A docstring starts with its signature, as in "name(a, b=1)\n--\n\nText".
template <class T>
class BoxType {
 public:
  BoxType(py::module_& module, const char* name, const char* doc,
          std::vector<PyType_Slot> slots = {})
      : name_(name) {
    static const std::string full_name = std::string("paceline.") + name;
    slots.push_back(slot(Py_tp_new, &Box<T>::construct));
    slots.push_back(slot(Py_tp_dealloc, &Box<T>::destroy));
    slots.push_back({Py_tp_doc, const_cast<char*>(doc)});
    if constexpr (kHoldsObjects<T>) slots.push_back(slot(Py_tp_traverse, &Box<T>::traverse));
    slots.push_back({0, nullptr});
    constexpr unsigned flags = Py_TPFLAGS_DEFAULT | (kHoldsObjects<T> ? Py_TPFLAGS_HAVE_GC : 0);
    PyType_Spec spec{full_name.c_str(), sizeof(Box<T>), 0, flags, slots.data()};
    type_ = PyType_FromSpec(&spec);
    if (!type_) throw py::error_already_set();
    Box<T>::type = reinterpret_cast<PyTypeObject*>(type_.ptr());
    module.attr(name) = type_;
    def("__repr__", [](const T& self) { return self.text(); });
  }

  BoxType(const BoxType&) = delete;

  ~BoxType() {
    Box<T>::type->tp_flags |= Py_TPFLAGS_IMMUTABLETYPE;
    if (!Box<T>::call_slot) return;
    Box<T>::type->tp_vectorcall_offset = offsetof(Box<T>, call);
    Box<T>::type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  }

  template <class Function, class... Extra>
  BoxType& constructor(Function function, const Extra&... extra) {
    Box<T>::factory = py::cpp_function(function, py::name(name_), extra...).release().ptr();
    return *this;
  }

  template <class Function, class... Extra>
  BoxType& def(const char* name, Function function, const Extra&... extra) {
    return set(name, py::cpp_function(function, py::name(name), py::is_method(type_), extra...));
  }

  template <class Getter>
  BoxType& property(const char* name, Getter getter, const char* doc = "") {
    const py::handle builtin(reinterpret_cast<PyObject*>(&PyProperty_Type));
    const auto get = [getter](const T& self) { return std::invoke(getter, self); };
    return set(name, builtin(py::cpp_function(get), py::none(), py::none(), doc));
  }

  BoxType& set(const char* name, const py::object& value) {
    type_.attr(name) = value;
    return *this;
  }

  // Adds state_dict's other half, under both its names. pybind11 must not see the second: it takes
  // a function called __setstate__ for a constructor of one of its own classes.
  template <class Function>
  BoxType& loaded_by(Function load, const char* doc) {
    def("load_state_dict", load, py::arg("state"), doc);
    return set("__setstate__", type_.attr("__dict__")["load_state_dict"]);
  }

  BoxType& compared_by_text() {
    def("__eq__", [](const T& a, const T& b) { return a.text() == b.text(); }, py::is_operator());
    return def("__hash__", [](const T& self) { return py::hash(py::str(self.text())); });
  }

  // Pickles as the constructor's arguments, read from the attributes of the same names, and then
  // as state_dict() if there is one.
  BoxType& pickled_by(std::vector<const char*> arguments) {
    return def("__reduce__", [arguments](py::handle self) -> py::tuple {
      py::dict kwargs;
      for (const char* name : arguments) kwargs[name] = self.attr(name);
      if constexpr (std::is_base_of_v<Detector, T>) {
        const T* const own = Box<T>::find(self);
        if (own && own->mode_was_assumed && own->direction() == Mode::min)
          kwargs.attr("pop")("mode");
      }
      return py::make_tuple(
          py::module_::import("copyreg").attr("__newobj_ex__"),
          py::make_tuple(py::type::of(self), py::tuple(), kwargs),
          py::hasattr(self, "state_dict") ? self.attr("state_dict")() : py::none());
    });
  }

 private:
  const char* name_;
  py::handle type_;
};

template <class T, class... Each>
constexpr bool is_among(Kinds<Each...>) {
  return (std::is_same_v<T, Each> || ...);
}

class ControllerHandle;
class RateWriter;
class Stepper;

template <class T>
inline constexpr bool kIsBoxed =
    is_among<T>(Detectors{}) || is_among<T>(Actions{}) ||
    is_among<T>(Kinds<Schedule, Rule, Controller, ControllerHandle, RateWriter, Stepper>{});

// Lets pybind11 pass boxed values in and out.
template <class T>
struct BoxCaster {
  static constexpr auto name = py::detail::const_name("object");
  template <class>
  using cast_op_type = T&;

  bool load(py::handle source, bool) { return (value = Box<T>::find(source)) != nullptr; }
  operator T&() { return *value; }
  static py::handle cast(T source, py::return_value_policy, py::handle) {
    return Box<T>::make(std::move(source)).release();
  }

  T* value = nullptr;
};

}  // namespace paceline::bindings

template <class T>
struct pybind11::detail::type_caster<T, std::enable_if_t<paceline::bindings::kIsBoxed<T>>>
    : paceline::bindings::BoxCaster<T> {};
