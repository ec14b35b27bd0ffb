#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;
using Operation = Schedule (*)(const Schedule&, const Schedule&);

template <class Step>
void evaluate_without_gil(const Schedule& schedule, const Step* steps, py::array_t<double>& out) {
  double* const values = out.mutable_data();
  const auto count = static_cast<std::size_t>(out.size());
  const py::gil_scoped_release release;
  schedule.evaluate(steps, values, count);
}

// Whether `steps` can be read where it lies, as a plain C array of Step.
template <class Step>
bool is_plain(const py::array& steps) {
  return py::isinstance<py::array_t<Step, py::array::c_style>>(steps) &&
         reinterpret_cast<std::uintptr_t>(steps.data()) % alignof(Step) == 0;
}

py::array evaluate(const Schedule& schedule, const py::array& steps) {
  const bool whole = is_plain<std::int64_t>(steps);
  if (!whole && !is_plain<double>(steps)) {
    py::array_t<double> out = steps.attr("astype")("float64", "C");
    evaluate_without_gil(schedule, out.data(), out);
    return std::move(out);
  }
  py::array_t<double> out(std::vector<py::ssize_t>(steps.shape(), steps.shape() + steps.ndim()));
  if (whole) {
    evaluate_without_gil(schedule, static_cast<const std::int64_t*>(steps.data()), out);
  } else {
    evaluate_without_gil(schedule, static_cast<const double*>(steps.data()), out);
  }
  return std::move(out);
}

// Whether `object` is an array, a tensor or a list: one of no dimensions counts only from NumPy.
bool has_many_steps(py::handle object) {
  if (!PySequence_Check(object.ptr()) && !PyMapping_Check(object.ptr())) return false;
  if (py::isinstance<py::array>(object)) return true;
  return !py::getattr(object, "ndim", py::int_(1)).equal(py::int_(0));
}

// schedule(argument), for anything but a plain int or float.
PACELINE_NOINLINE py::object call_schedule(const Schedule& schedule, py::handle argument) {
  if (const Schedule* inner = Box<Schedule>::find(argument)) return py::cast(schedule(*inner));
  if (!py::isinstance<py::str>(argument) && has_many_steps(argument)) {
    return evaluate(schedule, to_real_array(argument, "steps"));
  }
  return py::float_(schedule(to_number(argument, "step")));
}

PACELINE_FLATTEN PyObject* schedule_call(PyObject* self, PyObject* const* args, std::size_t count,
                                         PyObject* names) {
  return guarded([&] {
    static constexpr Signature<1> kSignature{"schedule(step)", {"step"}, 1};
    PyObject* const step = match(kSignature, args, PyVectorcall_NARGS(count), names)[0];
    const Schedule& schedule = Box<Schedule>::of(self);
    if (PyLong_CheckExact(step)) {
      if (const auto whole = whole_in(step))
        return PyFloat_FromDouble(schedule(static_cast<double>(*whole)));
    } else if (PyFloat_CheckExact(step)) {
      return PyFloat_FromDouble(schedule(PyFloat_AS_DOUBLE(step)));
    }
    return call_schedule(schedule, step).release().ptr();
  });
}

void def_operator(BoxType<Schedule>& type, const std::string& name, Operation operation) {
  for (const bool reflected : {false, true}) {
    const std::string method = (reflected ? "__r" : "__") + name + "__";
    type.def(method.c_str(), [=](const Schedule& self, py::handle other) -> py::object {
      if (!Box<Schedule>::find(other) && !is_number(other)) {
        return py::reinterpret_borrow<py::object>(Py_NotImplemented);
      }
      const Schedule operand = to_schedule(other, "an operand");
      return py::cast(reflected ? operation(operand, self) : operation(self, operand));
    });
  }
}

void bind_type(py::module_& module) {
  Box<Schedule>::call_slot = &schedule_call;
  BoxType<Schedule> type(
      module, "Schedule",
      "An immutable function of the step, built by `sgdr`, `piecewise`, `parse` and the rest.\n\n"
      "Call it with a step for a float, with an array of steps for an array, or with another\n"
      "schedule to compose the two. `repr` gives the text that `parse` reads back.\n\n"
      ">>> (0.5 ** step)(2), (0.5 ** step)(step // 10)\n(0.25, (0.5 ** step)(step // 10))",
      {slot(Py_tp_call, &PyVectorcall_Call)});
  type.constructor([](const py::args&, const py::kwargs&) {
        throw py::type_error("build a Schedule with paceline.sgdr, paceline.parse and the like");
      })
      .compared_by_text()
      .def("__neg__", [](const Schedule& self) { return -1.0 * self; })
      .def("__copy__", [](py::object self) { return self; })
      .def("__deepcopy__", [](py::object self, py::handle) { return self; })
      .set("__array_ufunc__", py::none());  // So that `numpy.float64(2) * s` reaches __rmul__.
  def_operator(type, "add", &operator+);
  def_operator(type, "sub", &operator-);
  def_operator(type, "mul", &operator*);
  def_operator(type, "truediv", &operator/);
  def_operator(type, "floordiv", &floor_divide);
  def_operator(type, "pow", &power);
}

Schedule make_piecewise(py::handle points, py::handle shape) {
  std::vector<Knot> knots;
  for (const py::object& point : to_items(points, "piecewise: points", kMaxKnots)) {
    const auto fields = to_fields(point, "piecewise: each of points", "a pair (step, value)", 2);
    knots.push_back({to_number(fields[0], "piecewise: each step in points"),
                     to_number(fields[1], "piecewise: each value in points")});
  }
  constexpr char kShape[] = "piecewise: shape";
  const auto to_shape = [&](py::handle name) { return shape_named(to_text(name, kShape), kShape); };
  if (py::isinstance<py::str>(shape)) return piecewise(std::move(knots), to_shape(shape));
  std::vector<Shape> shapes;
  for (const py::object& name : to_items(shape, kShape, kMaxKnots))
    shapes.push_back(to_shape(name));
  return piecewise(std::move(knots), std::move(shapes));
}

Schedule make_chain(py::handle items) {
  std::vector<Stage> stages;
  for (const py::object& item : to_items(items, "chain: stages", kMaxNodes)) {
    const auto fields = to_fields(item, "chain: each stage", "a pair (start, schedule)", 2);
    stages.push_back({to_number(fields[0], "chain: each start"),
                      to_schedule(fields[1], "chain: each schedule")});
  }
  return chain(std::move(stages));
}

}  // namespace

void bind_schedules(py::module_& module) {
  bind_type(module);
  module.attr("step") = step();
  module.attr("MAX_NODES") = kMaxNodes;
  module.attr("MAX_KNOTS") = kMaxKnots;
  module.def(
      "instruction_set", &instruction_set,
      "instruction_set()\n--\n\nWhat arrays are evaluated with: 'avx512', 'avx2' or 'portable'.");
  module.def("with_mistake", [](py::handle schedule, py::handle note) {
    return to_schedule(schedule, "schedule").with_mistake(to_text(note, "note"));
  });
  module.def("mistake_in", [](py::handle schedule) -> py::object {
    const auto note = to_schedule(schedule, "schedule").mistake();
    if (!note) return py::none();
    return py::str(*note);
  });
  module.def(
      "constant", [](py::handle v) { return constant(to_number(v, "constant: value")); }, "v"_a,
      "constant(v)\n--\n\nThe schedule that is `v` at every step.\n\n>>> constant(0.1)(1000)\n0.1");
  module.def(
      "minimum",
      [](py::handle a, py::handle b) {
        return minimum(to_schedule(a, "minimum: a"), to_schedule(b, "minimum: b"));
      },
      "a"_a, "b"_a,
      "minimum(a, b)\n--\n\nThe lower of two schedules at each step.\n\n>>> minimum(step, 2)([1, "
      "3]).tolist()\n[1.0, 2.0]");
  module.def(
      "maximum",
      [](py::handle a, py::handle b) {
        return maximum(to_schedule(a, "maximum: a"), to_schedule(b, "maximum: b"));
      },
      "a"_a, "b"_a,
      "maximum(a, b)\n--\n\nThe higher of two schedules at each step.\n\n>>> maximum(step, 2)([1, "
      "3]).tolist()\n[2.0, 3.0]");
  module.def(
      "log", [](py::handle a) { return logarithm(to_schedule(a, "log: a")); }, "a"_a,
      R"(log(a)
--

The natural logarithm of a schedule at each step.

>>> (log(step + 1) / log(100))([0, 9, 99]).round(9).tolist()
[0.0, 0.5, 1.0])");
  module.def("piecewise", &make_piecewise, "points"_a, "shape"_a = "linear",
             R"(piecewise(points, shape='linear')
--

Interpolate between knots (step, value), held flat before the first and after the last.

`shape` is one name, or one per segment: hold, linear, cosine, geometric or sqrt (the "1-sqrt"
cooldown). Two knots on one step are a jump.

>>> piecewise([(0, 0), (10, 1), (20, 0)])(15)
0.5)");
  module.def("chain", &make_chain, "stages"_a, R"(chain(stages)
--

RateState stages (start, schedule) in turn. Each counts steps from its own start; the first start is 0.

>>> chain([(0, 1), (10, step)])(13)
3.0)");
  module.def(
      "repeat",
      [](py::handle cycle, py::handle period, py::handle growth, py::handle gain) {
        return repeat(to_schedule(cycle, "repeat: cycle"), to_number(period, "repeat: period"),
                      to_number(growth, "repeat: growth"), to_number(gain, "repeat: gain"));
      },
      "cycle"_a, "period"_a, py::kw_only(), "growth"_a = 1, "gain"_a = 1,
      R"(repeat(cycle, period, *, growth=1, gain=1)
--

RateState `cycle` over its steps 0..period, again and again.

Cycle k is stretched by growth**k and multiplied by gain**k.

>>> repeat(step, 10, gain=0.5)(13)
1.5)");
  module.def(
      "sgdr",
      [](py::handle high, py::handle low, py::handle period, py::handle growth,
         py::handle peak_decay, py::handle inclusive) {
        return sgdr(to_number(high, "sgdr: high"), to_number(low, "sgdr: low"),
                    to_number(period, "sgdr: period"), to_number(growth, "sgdr: growth"),
                    to_number(peak_decay, "sgdr: peak_decay"),
                    to_flag(inclusive, "sgdr: inclusive"));
      },
      "high"_a, "low"_a, "period"_a, py::kw_only(), "growth"_a = 2, "peak_decay"_a = 1,
      "inclusive"_a = false,
      R"(sgdr(high, low, period, *, growth=2, peak_decay=1, inclusive=False)
--

Cosine annealing with warm restarts (Loshchilov and Hutter, arXiv:1608.03983).

Cycle k lasts period * growth**k steps and peaks at max(low, high * peak_decay**k). With p the share
of the cycle that is done, the value is low + (peak - low) * (1 + cos(pi * p)) / 2. `inclusive` adds
one step to each cycle, so that it reaches `low`.

>>> sgdr(1, 0, 10)([0, 5, 10, 20, 30]).tolist()
[1.0, 0.5, 1.0, 0.5, 1.0])");
}

}  // namespace paceline::bindings
