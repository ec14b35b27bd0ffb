#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;
using Operation = Schedule (*)(const Schedule&, const Schedule&);

constexpr const char* kScheduleDoc =
    R"(An immutable function from the step to a value, which is usually the learning rate.

It has no constructor. Build one with a recipe such as `cosine`, with a building block such as
`piecewise`, or with `parse`. Schedules and numbers combine with `+ - * / // **`.

What `schedule(step)` returns depends on its argument:

- A step, counted from 0, gives a float. A negative or non-finite step raises ValueError.
- A list or an array of steps gives a float64 array, with the same values bit for bit.
- Another schedule gives their composition, which is a schedule too.

`repr` gives the text that `parse` reads back, and two schedules are equal when their texts are. A
schedule can be hashed, pickled, and shared among threads.

Steps are exact up to 2^53, so they may count tokens. Inside a composition, a step below 0 reads as
0. A result that is not finite raises ValueError. A negative one is allowed, since a schedule can
drive other things than a rate, but a `Scheduler` refuses a negative rate.

A schedule may have 100 levels of nesting, 10,000 nodes counted with repeats, and 100,000 knots.

Example:
    >>> halving = 0.5 ** step
    >>> halving(2)
    0.25
    >>> halving([0, 1, 2]).tolist()
    [1.0, 0.5, 0.25]
    >>> halving(step // 10)
    (0.5 ** step)(step // 10))";

constexpr const char* kConstantDoc = R"(constant(v)
--

The schedule that has the same value at every step.

Args:
    v: The value, which must be finite.

Example:
    >>> constant(0.1)(1000)
    0.1)";

constexpr const char* kMinimumDoc = R"(minimum(a, b)
--

The schedule that is the lower of two schedules at each step.

Args:
    a: A schedule or a number.
    b: Another schedule or number.

Example:
    >>> minimum(step, 2)([1, 3]).tolist()
    [1.0, 2.0])";

constexpr const char* kMaximumDoc = R"(maximum(a, b)
--

The schedule that is the higher of two schedules at each step.

Args:
    a: A schedule or a number.
    b: Another schedule or number.

Example:
    >>> maximum(step, 2)([1, 3]).tolist()
    [2.0, 3.0])";

constexpr const char* kLogDoc = R"(log(a)
--

The schedule that is the natural logarithm of another at each step.

Args:
    a: A schedule or a number. Where it is not positive, the logarithm is not finite, and a
        schedule raises ValueError for a result that is not finite.

Example:
    >>> (log(step + 1) / log(100))([0, 9, 99]).round(9).tolist()
    [0.0, 0.5, 1.0])";

constexpr const char* kPiecewiseDoc = R"(piecewise(points, shape='linear')
--

The schedule that interpolates between knots, and is flat before the first and after the last.

For a segment from a value `a` to a value `b`, of which the share p is done:

- "linear" is `a + (b - a) * p`.
- "cosine" is `b + (a - b) * (1 + cos(pi * p)) / 2`.
- "sqrt", the "1-sqrt" cooldown, is `b + (a - b) * (1 - sqrt(p))`.
- "geometric" is `a * (b / a)**p`.
- "hold" stays at `a` until the next knot.

Args:
    points: The knots, as pairs `(step, value)` in the order of their steps. The value at a knot is
        exact. Two knots on one step are a jump, and the second gives that step's value.
    shape: The name of a shape for all the segments, or a list with a name for each segment.

Example:
    >>> piecewise([(0, 0), (10, 1), (20, 0)])(15)
    0.5
    >>> piecewise([(0, 0), (10, 1), (20, 0)], ["linear", "hold"])([5, 15, 20]).tolist()
    [0.5, 1.0, 0.0])";

constexpr const char* kChainDoc = R"(chain(stages)
--

The schedule that runs several schedules in turn.

Args:
    stages: Pairs `(start, schedule)` in the order of their starts, of which the first must be 0.
        From its start until the next, a stage gives `schedule(step - start)`, so it counts steps
        from its own start. A number may stand for a constant schedule.

Example:
    >>> chain([(0, 1), (10, step)])([9, 10, 13]).tolist()
    [1.0, 0.0, 3.0])";

constexpr const char* kRepeatDoc = R"(repeat(cycle, period, *, growth=1, gain=1)
--

The schedule that runs `cycle` over its steps from 0 to `period`, again and again.

Cycle k, counted from 0, is stretched by `growth**k` and multiplied by `gain**k`. A cycle's start
that is within rounding of a whole step is that step, here and in `sgdr`. So a period of 10 and a
growth of 1.1 restart at 21, although the binary sum is 21.000000000000004.

Args:
    cycle: The schedule of the first cycle.
    period: The length of the first cycle. It must be positive, and may be fractional.
    growth: How many times longer a cycle is than the one before. It must be at least 1.
    gain: What the values are multiplied by from one cycle to the next. It must not be negative.

Example:
    >>> repeat(step, 10, gain=0.5)([3, 13, 23]).tolist()
    [3.0, 1.5, 0.75])";

constexpr const char* kSgdrDoc =
    R"(sgdr(high, low, period, *, growth=2, peak_decay=1, inclusive=False)
--

Cosine annealing with warm restarts (Loshchilov and Hutter, arXiv:1608.03983).

Cycle k, counted from 0, lasts `period * growth**k` steps and starts at the peak
`max(low, high * peak_decay**k)`. With p the share of the cycle that is done, the value is
`low + (peak - low) * (1 + cos(pi * p)) / 2`.

Args:
    high: The rate at the start of the first cycle. It must be at least `low`.
    low: The rate towards which every cycle falls.
    period: The length of the first cycle. It must be positive, and may be fractional.
    growth: How many times longer a cycle is than the one before. It must be at least 1.
    peak_decay: What the peak is multiplied by at each restart. It must not be negative.
    inclusive: Whether to add one step to each cycle, so that the rate reaches `low` before the
        restart.

Example:
    >>> sgdr(1, 0, 10)([0, 5, 10, 20, 30]).tolist()
    [1.0, 0.5, 1.0, 0.5, 1.0])";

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
  static PyObject* const ndim_key = interned("ndim");
  return !py::getattr(object, ndim_key, py::int_(1)).equal(py::int_(0));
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
  BoxType<Schedule> type(module, "Schedule", kScheduleDoc, {slot(Py_tp_call, &PyVectorcall_Call)});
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
  module.def(
      "with_mistake",
      [](py::handle schedule, py::handle note) {
        return to_schedule(schedule, "schedule").with_mistake(to_text(note, "note"));
      },
      "with_mistake(schedule, note, /)\n--\n\nAn equal schedule that keeps a recipe's warning "
      "about one of its arguments.");
  module.def(
      "mistake_in",
      [](py::handle schedule) -> py::object {
        const auto note = to_schedule(schedule, "schedule").mistake();
        if (!note) return py::none();
        return py::str(*note);
      },
      "mistake_in(schedule, /)\n--\n\nThe note that `with_mistake` left on a schedule or on a part "
      "of it, or None.");
  module.def(
      "constant", [](py::handle v) { return constant(to_number(v, "constant: value")); }, "v"_a,
      kConstantDoc);
  module.def(
      "minimum",
      [](py::handle a, py::handle b) {
        return minimum(to_schedule(a, "minimum: a"), to_schedule(b, "minimum: b"));
      },
      "a"_a, "b"_a, kMinimumDoc);
  module.def(
      "maximum",
      [](py::handle a, py::handle b) {
        return maximum(to_schedule(a, "maximum: a"), to_schedule(b, "maximum: b"));
      },
      "a"_a, "b"_a, kMaximumDoc);
  module.def(
      "log", [](py::handle a) { return logarithm(to_schedule(a, "log: a")); }, "a"_a, kLogDoc);
  module.def("piecewise", &make_piecewise, "points"_a, "shape"_a = "linear", kPiecewiseDoc);
  module.def("chain", &make_chain, "stages"_a, kChainDoc);
  module.def(
      "repeat",
      [](py::handle cycle, py::handle period, py::handle growth, py::handle gain) {
        return repeat(to_schedule(cycle, "repeat: cycle"), to_number(period, "repeat: period"),
                      to_number(growth, "repeat: growth"), to_number(gain, "repeat: gain"));
      },
      "cycle"_a, "period"_a, py::kw_only(), "growth"_a = 1, "gain"_a = 1, kRepeatDoc);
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
      "inclusive"_a = false, kSgdrDoc);
}

}  // namespace paceline::bindings
