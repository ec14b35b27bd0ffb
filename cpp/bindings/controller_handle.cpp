#include "controller_handle.hpp"

#include "arguments.hpp"
#include "bindings.hpp"
#include "fast_calls.hpp"

namespace paceline::bindings {
namespace {

using namespace py::literals;
using Handle = ControllerHandle;

Controller& controller_in(PyObject* self) { return *Box<Handle>::of(self); }

PyGetSetDef handle_getters[] = {
    {"ticks",
     [](PyObject* self, void*) { return PyLong_FromLongLong(controller_in(self).ticks()); },
     nullptr, "The updates that were made or skipped.", nullptr},
    {"has_news", [](PyObject* self, void*) { return verdict(controller_in(self).has_news()); },
     nullptr, nullptr, nullptr},
    {"is_on_trial",
     [](PyObject* self, void*) { return verdict(controller_in(self).is_on_trial()); }, nullptr,
     nullptr, nullptr},
    {"guard_task",
     [](PyObject* self, void*) {
       return PyLong_FromLong(static_cast<long>(controller_in(self).guard_task()));
     },
     nullptr, nullptr, nullptr},
    {"missing_losses",
     [](PyObject* self, void*) {
       return PyLong_FromLongLong(controller_in(self).missing_losses());
     },
     nullptr, nullptr, nullptr},
    {}};

DeferredLosses::Slots to_slots(py::handle items) {
  DeferredLosses::Slots slots;
  if (items.is_none()) return slots;
  for (const py::object& item : to_items(items, "slots", kMaxWindow)) {
    slots.push_back(to_optional_number(item, "each slot"));
  }
  return slots;
}

void fill(Handle& self, py::handle losses, py::handle drops, py::handle skips, bool were_sent,
          bool are_means) {
  const DeferredLosses::Slots given_losses = to_slots(losses);
  const DeferredLosses::Slots given_drops = to_slots(drops);
  const DeferredLosses::Slots given_skips = to_slots(skips);
  self->deferred.fill(were_sent, given_losses, given_drops, given_skips, are_means);
}

std::size_t to_unshared(py::handle count) {
  return static_cast<std::size_t>(checked_count("unshared", to_whole(count, "unshared"), 0));
}

void old_weights_restored(Handle& self, py::handle back_to) {
  self->old_weights_restored(back_to.is_none() ? std::nullopt
                                               : std::optional(to_whole(back_to, "back_to")));
}

// Feeds the rules with what was sent, and counts the rest as sent.
void deliver(Handle& self) {
  self->deliver();
  self->deferred.mark_sent();
}

// For each unsent update: its slot; the loss that the host gave, or True if it is in the slot; and
// the drops that the host knows of.
py::list unsent(const Handle& self) {
  py::list rows;
  for (const DeferredUpdate& update : std::deque(self->deferred.updates)) {
    if (update.is_sent) continue;
    const py::object loss = update.loss_is_in_slot ? py::bool_(true) : or_none(update.loss);
    rows.append(py::make_tuple(update.slot, loss, update.gradients.dropped));
  }
  return rows;
}

// In the order of `PendingUpdate`, in python/paceline/_driver/stored.py.
py::list pending_rows(const Handle& self) {
  py::list rows;
  for (const DeferredUpdate& update : std::deque(self->deferred.updates)) {
    rows.append(py::make_tuple(update.index, update.step, update.rate, update.is_skipped,
                               update.then_rose, or_none(update.loss), update.by,
                               update.must_be_undone, update.gradients.checked,
                               update.gradients.dropped));
  }
  return rows;
}

DeferredUpdate to_pending(py::handle row) {
  const char* const what = "state: a pending update";
  const auto cells = to_fields(row, what, "ten values", 10);
  DeferredUpdate update;
  update.index = checked_count(what, to_whole(cells[0], what), 0);
  update.step = checked_count(what, to_whole(cells[1], what), 0);
  update.rate = checked_finite(what, to_number(cells[2], what));
  update.is_skipped = to_flag(cells[3], what);
  update.then_rose = to_flag(cells[4], what);
  update.loss = to_optional_number(cells[5], what);
  update.by = checked_count(what, to_whole(cells[6], what), 0);
  update.must_be_undone = to_flag(cells[7], what);
  update.gradients.checked = checked_count(what, to_whole(cells[8], what), 0);
  update.gradients.dropped =
      checked_count(what, to_whole(cells[9], what), 0, update.gradients.checked);
  return update;
}

// Says whether the rate is now higher than it was saved.
bool load_with_pending(Handle& self, py::handle state, py::handle rows) {
  std::deque<DeferredUpdate> pending;
  for (const py::object& row : to_items(rows, "state: what is pending", kMaxWindow)) {
    pending.push_back(to_pending(row));
  }
  const bool rose = self->load(read_state(state), &warn);
  if (rose && !pending.empty()) pending.back().then_rose = true;
  self->deferred.updates = std::move(pending);
  self->host.is_driven = true;
  return rose;
}

void apply_overrides(Handle& self, py::handle rate, py::handle anneal, py::handle stop,
                     py::handle scale, py::handle rewarm) {
  const auto to_steps = [](py::handle steps, const char* what) {
    return steps.is_none() ? std::nullopt : std::optional(to_whole(steps, what));
  };
  self->apply_overrides({to_optional_number(rate, "learning_rate"), to_steps(anneal, "anneal"),
                         to_flag(stop, "stop"), to_optional_number(scale, "scale"),
                         to_steps(rewarm, "rewarm")});
}

py::tuple overrides_of(const Handle& self) {
  const Overrides overrides = self->current().overrides();
  return py::make_tuple(or_none(overrides.rate), or_none(overrides.anneal), overrides.stop,
                        or_none(overrides.scale), or_none(overrides.rewarm));
}

py::list take_notices(Handle& self) {
  py::list notices;
  for (const std::string& notice : self->take_notices()) notices.append(notice);
  return notices;
}

// Each is an action, or the rate of a pin, or None for a pin that was lifted.
py::list manual_changes(const Handle& self) {
  py::list changes;
  if (self->host.manual_tick != self->ticks()) return changes;
  for (const auto& change : std::vector(self->host.manual_changes)) {
    const Action* const action = std::get_if<Action>(&change);
    changes.append(action ? std::visit([](const auto& given) { return py::cast(given); }, *action)
                          : or_none(std::get<std::optional<double>>(change)));
  }
  return changes;
}

void mark_origin(Handle& self) {
  if (!self->host.is_driven) self->host.origin = std::make_shared<const Value>(self->state());
}

void return_to_origin(Handle& self) {
  if (const auto origin = self->host.origin) {
    self->load(*origin);
  } else {
    self->reset();
  }
}

}  // namespace

py::object tuned_of(const Controller& controller) {
  const std::shared_ptr<void>& tuned = controller.host.tuned;
  return tuned ? *static_cast<py::object*>(tuned.get()) : py::none();
}

void bind_controller_handle(py::module_& module) {
  BoxType<Handle>(module, "ControllerHandle",
                  "ControllerHandle(controller)\n--\n\nA controller's private members.",
                  {{Py_tp_getset, handle_getters}})
      .constructor([](py::object controller) { return Handle(std::move(controller)); },
                   "controller"_a)
      .property("is_driven", [](const Handle& self) { return self->host.is_driven; })
      .property("has_deferred", [](const Handle& self) { return !self->deferred.updates.empty(); })
      .property("overrides", &overrides_of)
      .property("manual_changes", &manual_changes)
      .property("peak", [](const Handle& self) { return self->current().peak(); })
      .property("watches_for_trouble",
                [](const Handle& self) {
                  return std::any_of(self->rules().begin(), self->rules().end(),
                                     std::mem_fn(&Rule::watches_for_trouble));
                })
      .property("rolls_back", [](const Handle& self) { return self->rolls_back(); })
      .property("is_search", [](const Handle& self) { return self->search().has_value(); })
      .property("is_searching",
                [](const Handle& self) { return self->search() && self->search()->is_searching(); })
      .property("longest_period",
                [](const Handle& self) {
                  return or_none(self->search() ? self->search()->longest_period() : std::nullopt);
                })
      .def("advance",
           [](Handle& self, py::handle loss, py::handle by) {
             self->advance(to_optional_number(loss, "loss"), to_whole(by, "by"));
           })
      .def("set_counts_epochs",
           [](Handle& self, bool counts_epochs) { self->set_counts_epochs(counts_epochs); })
      .def("end_epoch",
           [](Handle& self, py::handle mean_loss, py::handle first_update) {
             self->end_epoch(to_optional_number(mean_loss, "mean_loss"),
                             to_whole(first_update, "first_update"));
           })
      .def("seek",
           [](Handle& self, py::handle step) {
             self->seek(to_whole(step, "step"));
             self->host.is_driven = true;
           })
      .def("apply",
           [](Handle& self, py::handle action) { self->apply(to_action(action, "action")); })
      .property("dropped", [](const Handle& self) { return self->dropped(); })
      .property("failed_in_a_row", [](const Handle& self) { return self->failed_in_a_row(); })
      .property("trial_onset", [](const Handle& self) { return or_none(self->trial_onset()); })
      .property("onset_to_try_later",
                [](const Handle& self) { return or_none(self->onset_to_try_later()); })
      .def("take_new_drops", [](Handle& self) { return self->take_new_drops(); })
      .def("set_host_abilities",
           [](Handle& self, bool has_weights, bool drops_updates, std::uint32_t updates_at_a_time) {
             self->set_host_abilities({has_weights, drops_updates, updates_at_a_time});
           })
      .def("weights_checked",
           [](Handle& self, bool are_finite) { self->weights_checked(are_finite); })
      .def("old_weights_restored", &old_weights_restored)
      .def("trial_weights_settled", [](Handle& self) { self->trial_weights_settled(); })
      .def("rollback_done",
           [](Handle& self, py::handle back_to) {
             self->rollback_done(to_whole(back_to, "back_to"));
           })
      .property("is_rescuing", [](const Handle& self) { return self->is_rescuing(); })
      .def("take_planned_end", [](Handle& self) { return or_none(self->take_planned_end()); })
      .def("try_suspicion",
           [](Handle& self, py::handle unshared) { self->try_suspicion(to_unshared(unshared)); })
      .def("open_last_retrial", [](Handle& self) { self->open_last_retrial(); })
      .def("settle", [](Handle& self) { self->settle(); })
      .def(
          "trouble_since",
          [](const Handle& self, bool weights_are_non_finite, py::handle unshared) {
            return or_none(self->trouble_since(weights_are_non_finite, to_unshared(unshared)));
          },
          py::kw_only(), "weights_are_non_finite"_a = false, "unshared"_a = 0)
      .def("likely_harm_since",
           [](const Handle& self) { return or_none(self->likely_harm_since()); })
      .def("act_on_trouble",
           [](Handle& self, py::handle onset, bool weights_are_non_finite) {
             self->act_on_trouble(checked_count("onset", to_whole(onset, "onset"), 0),
                                  weights_are_non_finite);
           })
      .def("set_search_fallback",
           [](Handle& self, bool can_restore, py::handle own_rate) {
             self->set_search_fallback(can_restore, to_optional_number(own_rate, "own_rate"));
           })
      .def("assume_mode",
           [](Handle& self, py::handle metric, py::handle mode) {
             const std::string name = to_text(metric, "metric");
             self->assume_mode(name, mode_named(to_text(mode, "mode")));
           })
      .def("fill", &fill, "losses"_a, "drops"_a, "skips"_a, py::kw_only(), "were_sent"_a,
           "are_means"_a)
      .def("deliver", &deliver)
      .def("unsent", &unsent)
      .def("align",
           [](Handle& self, py::handle period) {
             const std::int64_t length = checked_count("period", to_whole(period, "period"), 1);
             self->deferred.align(self->ticks(), length);
           })
      .def("pending", &pending_rows)
      .def("load", &load_with_pending)
      .def("apply_overrides", &apply_overrides)
      .def("cool_down",
           [](Handle& self, py::handle share) { self->cool_down(to_number(share, "share")); })
      .def("refuse_negative_rates", [](Handle& self) { self->refuse_negative_rates(); })
      .def("take_events", [](Handle& self) { return to_python(self->take_events()); })
      .def("take_notices", &take_notices)
      .property("tuned", [](const Handle& self) { return tuned_of(*self); })
      .def("set_tuned",
           [](Handle& self, py::object tuned) {
             self->host.tuned = std::make_shared<py::object>(std::move(tuned));
           })
      .def("mark_origin", &mark_origin)
      .def("return_to_origin", &return_to_origin)
      // The garbage collector does not see the function, so it must not keep the controller alive.
      .def("on_manual_change", [](Handle& self, py::object function) {
        self->host.on_manual_change = [function](bool is_replaced) { function(is_replaced); };
      });
}

}  // namespace paceline::bindings
