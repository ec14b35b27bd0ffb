#include "reins.hpp"

#include "arguments.hpp"
#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;

PyObject* driven_step(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<2> kSignature{"step(loss, by)", {"loss", "by"}, 2};
    const auto given = match(kSignature, args, count, keywords);
    const std::optional<double> loss = loss_in(given[0], "loss");
    Box<Reins>::of(self).step(loss, by_in(given[1]));
    return Py_NewRef(Py_None);
  });
}

PyObject* defer(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    static constexpr Signature<1> kSignature{"defer(by)", {"by"}, 1};
    Box<Reins>::of(self).defer(by_in(match(kSignature, args, count, keywords)[0]), 1);
    return Py_NewRef(Py_None);
  });
}

PyMethodDef reins_methods[] = {
    fast_method("step", &driven_step, "step($self, /, loss, by)\n--\n\n"),
    fast_method("defer", &defer, "defer($self, /, by)\n--\n\n"),
    {}};

PyGetSetDef reins_getters[] = {
    {"ticks",
     [](PyObject* self, void*) { return PyLong_FromLongLong(Box<Reins>::of(self).ticks()); },
     nullptr, "The updates that were made or skipped.", nullptr},
    {"deferred",
     [](PyObject* self, void*) { return PyLong_FromLongLong(Box<Reins>::of(self)->deferred()); },
     nullptr, nullptr, nullptr},
    {"has_news", [](PyObject* self, void*) { return verdict(Box<Reins>::of(self)->has_news()); },
     nullptr, nullptr, nullptr},
    {}};

// `losses` are those of the latest updates that were deferred when `deferred` was `upto`. A load or
// a rollback may since have dropped some of them.
void deliver(Reins& self, py::handle upto, py::handle items) {
  const std::int64_t end = checked_count("upto", to_whole(upto, "upto"), 0);
  std::vector<std::optional<double>> losses;
  for (const py::object& item : to_items(items, "losses", kMaxWindow)) {
    losses.push_back(to_optional_number(item, "each loss"));
  }
  while (!self->pending().empty()) {
    const auto waiting = static_cast<std::int64_t>(self->pending().size());
    const std::int64_t from_end = end - (self->deferred() - waiting);
    if (from_end <= 0) break;
    const auto back = static_cast<std::size_t>(from_end);
    self->deliver(back <= losses.size() ? losses[losses.size() - back] : std::nullopt);
  }
}

py::list pending_rows(const Reins& self) {
  const std::deque<Controller::Pending> pending = self->pending();
  py::list rows;
  for (const auto& each : pending) {
    rows.append(py::list(
        py::make_tuple(each.update, each.step, each.rate, each.is_skipped, each.then_rose)));
  }
  return rows;
}

// Loads a state together with the rows of what was pending. Version 1 had only their number.
bool load_with_pending(Reins& self, py::handle state, py::handle rows) {
  std::vector<Controller::Pending> pending;
  for (const py::object& row : to_items(rows, "state: what is pending", kMaxWindow)) {
    const char* const what = "state: a pending update";
    const auto cells = to_fields(row, what, "five values", 5);
    pending.push_back({checked_count(what, to_whole(cells[0], what), 0),
                       checked_count(what, to_whole(cells[1], what), 0),
                       checked_finite(what, to_number(cells[2], what)), to_flag(cells[3], what),
                       to_flag(cells[4], what)});
  }
  const bool rose = self->load(read_state(state), &warn);
  if (rose && !pending.empty()) pending.back().then_rose = true;
  self->expect(pending);
  self->is_driven = true;
  return rose;
}

void apply_overrides(Reins& self, py::handle rate, py::handle anneal, py::handle stop,
                     py::handle scale, py::handle rewarm) {
  const auto to_steps = [](py::handle steps, const char* what) {
    return steps.is_none() ? std::nullopt : std::optional(to_whole(steps, what));
  };
  self->apply_overrides({to_optional_number(rate, "learning_rate"), to_steps(anneal, "anneal"),
                         to_flag(stop, "stop"), to_optional_number(scale, "scale"),
                         to_steps(rewarm, "rewarm")});
}

py::tuple orders_of(const Reins& self) {
  const Overrides overrides = self->current().overrides();
  return py::make_tuple(or_none(overrides.rate), or_none(overrides.anneal), overrides.stop,
                        or_none(overrides.scale), or_none(overrides.rewarm));
}

py::list take_notices(Reins& self) {
  py::list notices;
  for (const std::string& notice : self->take_notices()) notices.append(notice);
  return notices;
}

void mark_origin(Reins& self) {
  if (!self->is_driven) self->origin = std::make_shared<const Value>(self->state());
}

void return_to_origin(Reins& self) {
  if (const auto origin = self->origin) {
    self->load(*origin);
  } else {
    self->reset();
  }
}

}  // namespace

void bind_reins(py::module_& module) {
  BoxType<Reins>(module, "Reins", "Reins(controller)\n--\n\nWhat the driver holds a controller by.",
                 {{Py_tp_methods, reins_methods}, {Py_tp_getset, reins_getters}})
      .constructor([](py::object controller) { return Reins(std::move(controller)); },
                   "controller"_a)
      .property("is_driven", [](const Reins& self) { return self->is_driven; })
      .property("waiting", [](const Reins& self) { return self->pending().size(); })
      .property("missing_losses", [](const Reins& self) { return self->missing_losses(); })
      .property("orders", &orders_of)
      .property("longest_period",
                [](const Reins& self) {
                  return or_none(self->search() ? self->search()->longest_period() : std::nullopt);
                })
      .def("skip",
           [](Reins& self, py::handle loss) {
             self->skip(to_optional_number(loss, "loss"));
             self->is_driven = true;
           })
      .def("defer_skip", [](Reins& self) { self->skip_ahead(); })
      .def("seek",
           [](Reins& self, py::handle step) {
             self->seek(to_whole(step, "step"));
             self->is_driven = true;
           })
      .def("deliver", &deliver)
      .def("pending", &pending_rows)
      .def("load", &load_with_pending)
      .def("obey", &apply_overrides)
      .def("cool_down",
           [](Reins& self, py::handle share) { self->cool_down(to_number(share, "share")); })
      .def("rate_for", [](const Reins& self,
                          py::handle own) { return self->rate_for(to_schedule(own, "own")); })
      .def("set_search_fallback",
           [](Reins& self, py::handle can_restore, py::handle own_rate) {
             const bool flag = to_flag(can_restore, "can_restore");
             const std::optional<double> rate = to_optional_number(own_rate, "own_rate");
             self->set_search_fallback(flag, rate);
           })
      .def("refuse_negative_rates", [](Reins& self) { self->refuse_negative_rates(); })
      .def("take_events", [](Reins& self) { return to_python(self->take_events()); })
      .def("take_notices", &take_notices)
      .def("mark_origin", &mark_origin)
      .def("return_to_origin", &return_to_origin);
}

}  // namespace paceline::bindings
