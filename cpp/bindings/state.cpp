// Stored state, between plain builtins and Value. The core checks what it holds.
#include "arguments.hpp"
#include "bindings.hpp"

namespace paceline::bindings {
namespace {

// No Python code runs while it reads, so nothing can change under it. Its limits are on the totals,
// since a small object may hold one list many times over.
class StateReader {
 public:
  Value read(PyObject* item, const std::string& place, int depth) {
    checked_count("state: its depth", depth, 0, 20);
    checked_count("state: the number of items", ++items_, 0, 2'000'000);
    if (item == Py_None) return {};
    if (PyBool_Check(item)) return {item == Py_True};
    if (PyLong_CheckExact(item)) return {to_whole(item, place)};
    if (PyFloat_Check(item)) return {PyFloat_AS_DOUBLE(item)};
    if (PyUnicode_Check(item)) return {read_text(item, place)};
    if (PyDict_Check(item)) return read_dict(item, place, depth);
    if (PyList_CheckExact(item) || PyTuple_CheckExact(item)) return read_list(item, place, depth);
    refuse(place, "be a number, a string, a list or a dict", Py_TYPE(item)->tp_name);
  }

 private:
  std::string read_text(PyObject* text, const std::string& place) {
    const Py_ssize_t length = PyUnicode_GetLength(text);
    checked_count("the length of " + place, length, 0, 8'000'000);
    checked_count("state: the length of all its text", characters_ += length, 0, 250'000'000);
    return to_text(text, place);
  }

  Value read_dict(PyObject* dict, const std::string& place, int depth) {
    Value::List pairs;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &item);) {
      if (!PyUnicode_Check(key)) refuse("each key of " + place, "be text", Py_TYPE(key)->tp_name);
      const std::string name = read_text(key, place);
      Value::List pair(2);
      pair[0].data = name;
      pair[1] = read(item, place + "[" + excerpt(quoted_text(name), 40) + "]", depth + 1);
      pairs.push_back({std::move(pair)});
    }
    return {std::move(pairs)};
  }

  Value read_list(PyObject* list, const std::string& place, int depth) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(list);
    checked_count("the length of " + place, size, 0, kMaxWindow);
    PyObject **const first = PySequence_Fast_ITEMS(list), **const last = first + size;
    if (size > 0 && std::all_of(first, last, [](PyObject* item) { return PyFloat_Check(item); })) {
      checked_count("state: the number of values in all", numbers_ += size, 0, kMaxValuesHeld);
      std::vector<double> numbers(static_cast<std::size_t>(size));
      std::transform(first, last, numbers.begin(),
                     [](PyObject* f) { return PyFloat_AS_DOUBLE(f); });
      return {std::move(numbers)};
    }
    Value::List items;
    for (PyObject** item = first; item < last; ++item)
      items.push_back(read(*item, place, depth + 1));
    return {std::move(items)};
  }

  std::int64_t items_ = 0, numbers_ = 0, characters_ = 0;
};

struct StateWriter {
  py::object operator()(std::monostate) const { return py::none(); }
  py::object operator()(const Value& value) const { return std::visit(*this, value.data); }

  template <class T>
  py::object operator()(const std::vector<T>& items) const {
    py::list list;
    for (const T& item : items) list.append((*this)(item));
    return std::move(list);
  }

  template <class T>
  py::object operator()(const T& plain) const {
    return py::cast(plain);
  }
};

}  // namespace

py::dict write_state(const Value& state) {
  py::dict dict;
  for (const Value& field : std::get<Value::List>(state.data)) {
    const auto& pair = std::get<Value::List>(field.data);
    dict[StateWriter()(pair[0])] = StateWriter()(pair[1]);
  }
  return dict;
}

Value read_state(py::handle state) {
  if (!PyDict_Check(state.ptr())) refuse("state", "be a dict", Py_TYPE(state.ptr())->tp_name);
  return StateReader().read(state.ptr(), "state", 0);
}

}  // namespace paceline::bindings
