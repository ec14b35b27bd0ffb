// The one call that every adapter makes after each update. It takes the loss or puts it in its
// slot, advances, writes the rates, and calls Python only if a hook is due or the controller has
// news.
#include <chrono>
#include <limits>

#include "arguments.hpp"
#include "bindings.hpp"
#include "controller_handle.hpp"
#include "fast_calls.hpp"
#include "rate_writer.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

constexpr double kNever = std::numeric_limits<double>::infinity();

PyObject *ndim_key, *is_cpu_key, *requires_grad_key, *item_key;

bool is_true(py::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw py::error_already_set();
  return truth;
}

bool has_true(py::handle tensor, PyObject* key) {
  return is_true(owned(PyObject_GetAttr(tensor.ptr(), key)));
}

double number_in(py::handle array) {
  return to_number(owned(PyObject_CallMethodNoArgs(array.ptr(), item_key)), "loss");
}

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

// python/paceline/_core.pyi describes the members. Any call into Python may set them anew, so each
// is copied before it is called.
class Stepper {
 public:
  Stepper(py::object controller, py::object on_due, py::object to_scalar)
      : handle_(std::move(controller)),
        on_due_(std::move(on_due)),
        to_scalar_(std::move(to_scalar)),
        watches_loss_(handle_->watches(kLoss)) {}

  void step(py::handle given, std::int64_t by, py::handle skipped) {
    const py::object loss = scalar_of(given);
    const bool has_array = !loss.is_none() && !PyFloat_CheckExact(loss.ptr());
    const bool has_skip_array = !PyBool_Check(skipped.ptr());
    const bool has_drop_array = checked_ > 0 && !PyLong_Check(drops_.ptr());
    if (!is_prepared() || (has_array && is_unexpected(loss)) ||
        (has_skip_array && lacks_slots(skip_slots_, skipped)) ||
        (has_drop_array && lacks_slots(drop_slots_, py::object(drops_)))) {
      const py::object call = prepare;
      call(loss, by, skipped, has_drop_array ? drops_ : py::none());
    }
    if (period_ > 0) {
      defer(loss, has_array, by, skipped, has_skip_array);
    } else {
      const std::optional<double> number =
          has_array ? number_in(loss) : loss_in(loss.ptr(), "loss");
      const bool is_skipped = has_skip_array ? is_true(skipped.attr("tolist")()) : is_true(skipped);
      const Gradients gradients = read_gradients();
      is_skipped ? handle_->skip(number) : handle_->advance(number, by, gradients);
    }
    if (!repeats_gradients_) checked_ = 0;
    handle_->host.is_driven = true;
    write();
    if (handle_->has_news() || handle_->guard_task() != GuardTask::none ||
        handle_->ticks() >= due_tick || handle_->step() >= due_step ||
        (due_time < kNever && steady_seconds() >= due_time)) {
      owned(PyObject_CallNoArgs(py::object(on_due_).ptr()));
    }
  }

  void write() {
    if (!try_to_write()) {
      const py::object call = on_stale;
      call();
      try_to_write();
    }
  }

  void each_object(const ObjectVisitor& visit) const {
    for (const py::object* object :
         {&on_due_, &to_scalar_, &prepare, &tensor_type, &is_grad_enabled, &set_grad_enabled,
          &loss_slots_, &drop_slots_, &skip_slots_, &drops_, &writer, &on_stale, &watched,
          &watched_name}) {
      visit(*object);
    }
  }

  std::string text() const { return "Stepper(" + handle_->text() + ")"; }

  void note_gradients(py::handle checked, py::object drops, bool repeats) {
    checked_ = checked_count("checked", to_whole(checked, "checked"), 0);
    repeats_gradients_ = repeats;
    drops_ = std::move(drops);
  }

  void set_slots(py::handle length, const py::tuple& losses, const py::tuple& drops,
                 const py::tuple& skips, bool on_cpu) {
    period_ = checked_count("period", to_whole(length, "period"), 0);
    expects_cpu_ = on_cpu;
    is_set = true;
    loss_slots_ = losses;
    drop_slots_ = drops;
    skip_slots_ = skips;
    watched_address_ = address_watched();
  }

  py::object prepare = py::none();
  py::object tensor_type, is_grad_enabled, set_grad_enabled;
  py::object writer, on_stale;
  py::object watched, watched_name;
  bool is_set = false;
  std::int64_t due_tick = 0, due_step = kMaxCount;
  double due_time = kNever;

 private:
  bool is_tensor(py::handle value) const {
    return tensor_type &&
           PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
  }

  // None, a float, or an array with no dimensions that a rule will see.
  py::object scalar_of(py::handle given) const {
    auto loss = py::reinterpret_borrow<py::object>(given);
    if (loss.is_none() || PyFloat_CheckExact(loss.ptr())) return loss;
    const bool is_plain = reinterpret_cast<PyObject*>(Py_TYPE(loss.ptr())) == tensor_type.ptr();
    if (!is_plain || has_true(loss, ndim_key)) loss = py::object(to_scalar_)("loss", loss);
    return watches_loss_ || PyFloat_CheckExact(loss.ptr()) ? loss : py::none();
  }

  // Only the address is kept, so that what it was of can be freed.
  const void* address_watched() const {
    if (!watched) return nullptr;
    return owned(PyObject_GetAttr(py::object(watched).ptr(), py::object(watched_name).ptr())).ptr();
  }

  bool is_prepared() const { return is_set && address_watched() == watched_address_; }

  bool is_unexpected(py::handle array) const {
    return expects_cpu_ && is_tensor(array) && !has_true(array, is_cpu_key);
  }

  bool lacks_slots(const py::object& slots, py::handle array) const {
    return (period_ > 0 && py::len(slots) == 0) || is_unexpected(array);
  }

  Gradients read_gradients() const {
    if (checked_ == 0) return {};
    const py::object drops = drops_;
    const double count = PyLong_Check(drops.ptr()) ? to_number(drops, "drops") : number_in(drops);
    const auto most = static_cast<double>(checked_);
    return {checked_, count > 0 ? static_cast<std::int64_t>(std::min(count, most)) : 0};
  }

  void defer(py::handle loss, bool has_array, std::int64_t by, py::handle skipped,
             bool has_skip_array) {
    const auto slot = static_cast<std::size_t>(handle_->ticks() % period_);
    if (has_array) put(py::tuple(loss_slots_)[slot], loss);
    if (has_skip_array) put(py::tuple(skip_slots_)[slot], skipped);
    const std::optional<double> number = has_array ? std::nullopt : loss_in(loss.ptr(), "loss");
    const bool has_drop_array = checked_ > 0 && !PyLong_Check(drops_.ptr());
    if (has_drop_array) put(py::tuple(drop_slots_)[slot], py::object(drops_));
    const Gradients gradients = has_drop_array ? Gradients{checked_, 0} : read_gradients();
    DeferredUpdate& update = handle_->defer(by, skipped.ptr() == Py_True);
    update.gradients = gradients;
    update.drops_are_in_slot = has_drop_array;
    update.slot = slot;
    update.loss = number;
    update.loss_is_in_slot = has_array;
    update.skip_is_in_slot = has_skip_array;
  }

  // Gradients are turned off round the copy. `detach` would be one more tensor operation, and a
  // context manager costs more than the copy does.
  void put(const py::object& into_slot, py::handle array) const {
    const py::object set_enabled = set_grad_enabled;
    const bool records = is_tensor(array) && has_true(array, requires_grad_key) &&
                         is_true(owned(PyObject_CallNoArgs(py::object(is_grad_enabled).ptr())));
    const auto enable = [&](PyObject* flag) {
      if (records) owned(PyObject_CallOneArg(set_enabled.ptr(), flag));
    };
    enable(Py_False);
    try {
      owned(PyObject_CallOneArg(into_slot.ptr(), array.ptr()));
    } catch (...) {
      enable(Py_True);
      throw;
    }
    enable(Py_True);
  }

  bool try_to_write() const {
    const py::object held = writer;
    return !held || Box<RateWriter>::of(held.ptr()).write(*handle_);
  }

  ControllerHandle handle_;
  py::object on_due_, to_scalar_;
  bool watches_loss_, expects_cpu_ = false;
  std::int64_t period_ = 0;
  py::object loss_slots_ = py::tuple(), drop_slots_ = py::tuple(), skip_slots_ = py::tuple();
  std::int64_t checked_ = 0;  // The gradients that the host has checked for the next step.
  py::object drops_ = py::int_(0);
  bool repeats_gradients_ = false;
  const void* watched_address_ = nullptr;
};

namespace {

PyObject* stepper_step(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return guarded([&] {
    static constexpr Signature<3> kSignature{
        "step(loss=None, by=1, skipped=False)", {"loss", "by", "skipped"}, 0};
    const auto [loss, by, skipped] = match(kSignature, args, count, names);
    Box<Stepper>::of(self).step(loss ? loss : Py_None, by_in(by), skipped ? skipped : Py_False);
    return Py_NewRef(Py_None);
  });
}

PyObject* stepper_write(PyObject* self, PyObject*) {
  return guarded([&] {
    Box<Stepper>::of(self).write();
    return Py_NewRef(Py_None);
  });
}

PyObject* stepper_wake(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return guarded([&] {
    static constexpr Signature<3> kSignature{
        "wake_at(tick, step, seconds)", {"tick", "step", "seconds"}, 3};
    const auto [tick, step, seconds] = match(kSignature, args, count, names);
    const auto to_count = [](py::handle given) {
      const double number = to_number(given, "wake_at");
      return number < 0x1p53 ? static_cast<std::int64_t>(std::max(number, 0.0)) : kMaxCount + 1;
    };
    Stepper& stepper = Box<Stepper>::of(self);
    stepper.due_tick = to_count(tick);
    stepper.due_step = to_count(step);
    stepper.due_time = steady_seconds() + to_number(seconds, "wake_at");
    return Py_NewRef(Py_None);
  });
}

PyMethodDef stepper_methods[] = {
    fast_method("step", &stepper_step, "step($self, /, loss=None, by=1, skipped=False)\n--\n\n"),
    fast_method("wake_at", &stepper_wake, "wake_at($self, /, tick, step, seconds)\n--\n\n"),
    {"write", &stepper_write, METH_NOARGS, "write($self, /)\n--\n\n"},
    {}};

}  // namespace

void bind_stepper(py::module_& module) {
  ndim_key = interned("ndim");
  is_cpu_key = interned("is_cpu");
  requires_grad_key = interned("requires_grad");
  item_key = interned("item");
  BoxType<Stepper>(module, "Stepper",
                   "Stepper(controller, on_due, to_scalar)\n--\n\nMakes a controller's updates.",
                   {{Py_tp_methods, stepper_methods}})
      .constructor(
          [](py::object controller, py::object on_due, py::object to_scalar) {
            return Stepper(std::move(controller), std::move(on_due), std::move(to_scalar));
          },
          "controller"_a, "on_due"_a, "to_scalar"_a)
      .def("take_tensors",
           [](Stepper& self, py::type kind, py::object is_enabled, py::object set_enabled) {
             self.is_grad_enabled = std::move(is_enabled);
             self.set_grad_enabled = std::move(set_enabled);
             self.tensor_type = std::move(kind);
           })
      .def("watch",
           [](Stepper& self, py::object owner, py::str name) {
             self.watched_name = std::move(name);
             self.watched = std::move(owner);
           })
      .def("prepare_with",
           [](Stepper& self, py::object prepare) {
             self.is_set = false;
             self.prepare = std::move(prepare);
           })
      .def("set_slots",
           [](Stepper& self, py::handle period, const py::tuple& losses, const py::tuple& drops,
              const py::tuple& skips,
              bool expects_cpu) { self.set_slots(period, losses, drops, skips, expects_cpu); })
      .def("note_gradients",
           [](Stepper& self, py::handle checked, py::object drops, bool repeats) {
             self.note_gradients(checked, std::move(drops), repeats);
           })
      .def("write_with", [](Stepper& self, py::object writer, py::object on_stale) {
        if (!Box<RateWriter>::find(writer)) refuse_type("writer", "a RateWriter", writer);
        self.on_stale = std::move(on_stale);
        self.writer = std::move(writer);
      });
}

}  // namespace paceline::bindings
