#include "rate_writer.hpp"

#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

// With a tensor rate, torch's Adam divides by the rate, and gives NaN at 0.
constexpr double kLeastTensorRate = 1e-30;

PyObject *lr_key, *groups_key, *fill_key, *version_key;

py::object checked_dict(const py::object& group) {
  if (!PyDict_Check(group.ptr())) refuse_type("each parameter group", "a dict", group);
  return group;
}

void set_item(py::handle dict, py::handle key, py::handle value) {
  if (PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()) < 0) throw py::error_already_set();
}

// A tensor that now holds the value, or with None for the tensor, a float.
py::object holding(const py::object& tensor, double value) {
  const py::float_ number(value);
  if (tensor.is_none()) return number;
  owned(PyObject_CallMethodOneArg(tensor.ptr(), fill_key, number.ptr()));
  return tensor;
}

std::int64_t version_of_tensor(py::handle tensor) {
  return to_whole(owned(PyObject_GetAttr(tensor.ptr(), version_key)), "a tensor's version");
}

}  // namespace

RateWriter::RateWriter(py::handle optimizers, py::handle groups, py::handle extras)
    : optimizers_(to_items(optimizers, "optimizers", kMaxWindow)) {
  for (const py::object& row : to_items(groups, "groups", kMaxWindow)) {
    const auto cells = to_fields(row, "each group", "(group, ratio, schedule, tensor)", 4);
    const auto own =
        cells[2].is_none() ? std::nullopt : std::optional(to_schedule(cells[2], "own"));
    groups_.push_back(
        {checked_dict(cells[0]), to_number(cells[1], "ratio"), own, cells[3], {}, 0, 0});
  }
  for (const py::object& row : to_items(extras, "extras", kMaxWindow)) {
    const auto cells = to_fields(row, "each extra", "(group, key, position, schedule, tensor)", 5);
    const auto position =
        cells[2].is_none() ? std::nullopt : std::optional(to_whole(cells[2], "position"));
    extras_.push_back(
        {checked_dict(cells[0]), cells[1], position, to_schedule(cells[3], "extra"), cells[4]});
  }
}

bool RateWriter::write(const Controller& controller) {
  if (!has_same_groups() || !std::all_of(groups_.begin(), groups_.end(), is_as_written)) {
    return false;
  }
  for (Group& group : groups_) {
    write_rate(group,
               group.own ? controller.rate_for(*group.own) : controller.rate() * group.ratio);
  }
  for (const Extra& extra : extras_) write_extra(extra, controller.step());
  return true;
}

bool RateWriter::has_same_groups() const {
  std::size_t count = 0;
  for (const py::object& optimizer : optimizers_) {
    const py::object given = owned(PyObject_GetAttr(optimizer.ptr(), groups_key));
    const py::object list = owned(PySequence_Fast(given.ptr(), "param_groups must be a list"));
    for (Py_ssize_t k = 0; k < PySequence_Fast_GET_SIZE(list.ptr()); ++k, ++count) {
      if (count >= groups_.size()) return false;
      if (PySequence_Fast_GET_ITEM(list.ptr(), k) != groups_[count].dict.ptr()) return false;
    }
  }
  return count == groups_.size();
}

bool RateWriter::is_as_written(const Group& group) {
  if (!group.written) return true;
  PyObject* const held = PyDict_GetItem(group.dict.ptr(), lr_key);
  if (!group.tensor.is_none()) {
    return held == group.tensor.ptr() && version_of_tensor(group.tensor) == group.tensor_version;
  }
  return held == group.written.ptr() ||
         (held && PyFloat_CheckExact(held) && PyFloat_AS_DOUBLE(held) == group.rate);
}

void RateWriter::write_rate(Group& group, double rate) {
  if (group.written && rate == group.rate) return;
  const bool is_tensor = !group.tensor.is_none();
  const py::object value =
      holding(group.tensor, is_tensor ? std::max(rate, kLeastTensorRate) : rate);
  if (is_tensor) group.tensor_version = version_of_tensor(group.tensor);
  set_item(group.dict, lr_key, value);
  group.written = value;
  group.rate = rate;
}

void RateWriter::write_extra(const Extra& extra, std::int64_t step) {
  py::object value = holding(extra.tensor, extra.schedule(static_cast<double>(step)));
  if (extra.position) {
    const py::object items = owned(PySequence_List(py::object(extra.dict[extra.key]).ptr()));
    items[py::int_(*extra.position)] = value;
    value = py::tuple(items);
  }
  set_item(extra.dict, extra.key, value);
}

py::list RateWriter::rates() const {
  py::list rates(groups_.size());
  for (std::size_t i = 0; i < groups_.size(); ++i) rates[i] = groups_[i].rate;
  return rates;
}

py::list RateWriter::overwritten() const {
  py::list indices;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    if (!is_as_written(groups_[i])) indices.append(i);
  }
  return indices;
}

void RateWriter::each_object(const ObjectVisitor& visit) const {
  for (const py::object& optimizer : optimizers_) visit(optimizer);
  for (const Group& group : groups_) {
    visit(group.dict);
    visit(group.tensor);
    visit(group.written);
  }
  for (const Extra& extra : extras_) {
    visit(extra.dict);
    visit(extra.key);
    visit(extra.tensor);
  }
}

void bind_rate_writer(py::module_& module) {
  lr_key = interned("lr");
  groups_key = interned("param_groups");
  fill_key = interned("fill_");
  version_key = interned("_version");
  static PyGetSetDef getters[] = {
      {"rates",
       [](PyObject* self, void*) {
         return guarded([&] { return Box<RateWriter>::of(self).rates().release().ptr(); });
       },
       nullptr, "Those last written.", nullptr},
      {}};
  BoxType<RateWriter>(module, "RateWriter",
                      "RateWriter(optimizers, groups, extras)\n--\n\nWrites parameter groups.",
                      {{Py_tp_getset, getters}})
      .constructor([](py::handle optimizers, py::handle groups,
                      py::handle extras) { return RateWriter(optimizers, groups, extras); },
                   "optimizers"_a, "groups"_a, "extras"_a)
      .def("overwritten", [](const RateWriter& self) { return self.overwritten(); });
}

}  // namespace paceline::bindings
