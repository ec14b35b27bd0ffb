"""A callback that drives an optimizer's rate from a plan."""

import json
from typing import Any

import keras

from paceline._driver import (
    LOSS,
    ControlPath,
    Driver,
    EpochAdapter,
    HostState,
    OnEvent,
    Plan,
    Rules,
    RunInfo,
    migrations,
)
from paceline._driver.dashboards import plan_config
from paceline._driver.diagnostics import check_is_only_scheduler, refuse_other_schedule
from paceline._driver.held_saves import HeldSaves
from paceline._driver.lengths import EvenEpochs
from paceline._driver.rate_variable import RateRecord, RateVariable
from paceline._driver.state import State
from paceline.deadline import Deadline
from paceline.keras._backends import backend_for
from paceline.keras._flavours import has_settable_rate, keras_of
from paceline.keras._host import KerasHost
from paceline.keras._other_callbacks import OtherCallbacks
from paceline.keras._saved_state import run_before_savers, slot_of
from paceline.keras._updates import Updates
from paceline.snapshots import Snapshots


class Scheduler(EpochAdapter, keras.callbacks.Callback):
    """Set the rate from a plan, feed its rules, and stop `fit` when it says so.

    >>> callback = Scheduler("cosine(lr, 0, total, warmup=epoch)")

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
            By default it is the optimizer's own rate.
        rules: More rules for the plan: a `Rule`, a list of them, or their text.
        unit: What the plan's step counts. With "step", real updates, and rules on the loss get each
            update's own loss. With "epoch", epochs, and they get each epoch's mean. Rules on other
            metrics get the logged value of that name at each epoch's end, or each update's own if
            `train_step` logs one.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        snapshots: How many `Snapshots` to keep for a `Rollback`, and how far apart.
        on_event: A function that is called with each `Event`.
    """

    __module__ = "paceline.keras"

    async_safe = True  # Nothing that needs order is done in on_train_batch_end.
    _supports_tf_logs = True
    _chief_worker_only = None
    _updates: Updates | None = None
    _has_run = _is_first_batch = False

    def __init__(
        self,
        plan: Plan | None = None,
        *,
        rules: Rules = None,
        unit: str = "step",
        control_file: ControlPath = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        snapshots: Snapshots | None = None,
        on_event: OnEvent = None,
    ) -> None:
        super().__init__()
        self._variable = RateVariable()
        self._driver = Driver(
            plan,
            KerasHost,
            rules=rules,
            unit=unit,
            control_file=control_file,
            rewarm=rewarm,
            deadline=deadline,
            snapshots=snapshots,
            on_event=on_event,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"_driver": self._driver}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._variable = RateVariable()
        self._driver = migrations.upgraded_callback_pickle(state)["_driver"]

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._slot = slot_of(model)
        self._others = OtherCallbacks(run_before_savers(self, keras_of(model)), keras_of(model))

    def on_train_begin(self, logs: Any = None) -> None:
        check_is_only_scheduler(self._others.all(), Scheduler)
        self._fitted = self.model  # Unlike `model`, this does not sync JAX's state on each use.
        if not has_settable_rate(self._fitted.optimizer):
            raise TypeError(
                "this optimizer's learning rate cannot be set: build it with a number as its "
                "learning_rate, not a schedule (and K-FAC without adaptive=True)"
            )
        if not self._driver.has_plan and (setters := self._others.rate_setters()):
            refuse_other_schedule(type(setters[0]).__name__)
        self._backend = backend_for(self._fitted)
        self._updates, self._first_rate = None, self._backend.read_rate()
        self._loaded_rate = self._slot.loaded_rate

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._updates is None:  # Not in on_train_begin, where a backup may yet be restored.
            self._updates = self._new_updates()
            self._start(epoch, self._updates)
        else:
            self._variable.check_written(self.controller, self._backend.read_rate)
        self._set_rate()
        self._is_first_batch = True

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._is_first_batch:  # A later callback may have begun the epoch with a write.
            self._is_first_batch = False
            self._variable.check_written(self.controller, self._backend.read_rate)
        self._set_rate()
        if self._updates is not None:
            self._updates.expected = self._host.is_mid_update = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._updates is not None and not self._updates.is_wrapping:
            self._updates.after_execution(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._updates is not None:
            self._check_weights()

    def on_test_end(self, logs: Any = None) -> None:
        if self._updates is not None:
            self._driver.evaluated()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        logs["learning_rate"] = self._variable.record.written
        if self._updates is None or self._updates.is_halted:
            return
        self._check_weights()
        self._epoch_done(logs.get(LOSS))
        self._take_logged(logs)
        self._metrics.warn_if_missing()
        self._fitted.stop_training |= self.controller.stopped

    def on_train_end(self, logs: Any = None) -> None:
        if (updates := self._updates) is None:
            return
        if not (updates.is_halted or self._others.restore_best_weights()):
            self._run_hooks()
            self._driver.finish()
            self._held_saves.catch_up()
        updates.stop()
        self._updates = None
        self._others.release_saves()

    def _new_updates(self) -> Updates:
        return Updates(self._backend, self._on_update)

    def _start(self, epoch: int, updates: Updates) -> None:
        applied, epochs, live = updates.batches_applied(), self.params["epochs"], self._slot.live
        saved = migrations.upgraded(json.loads(self._slot.loaded)) if self._slot.loaded else None
        previous = live() if live else None
        own = next((each for each in (saved, previous) if each and each["mark"] == applied), None)
        batches = _batches_before_rollbacks(applied, own, updates.batches_per_update)
        done: int | None
        if self._by_step:
            each = EvenEpochs(
                self.params.get("steps"), updates.batches_per_update, updates.may_skip
            )
            no_length = "The data has no length: give fit its steps_per_epoch"
            run, done = (
                each.run(epoch, epochs, batches, no_length),
                each.updates_done(epoch, batches),
            )
        else:
            done = epoch or (None if batches and self._has_run else 0)
            run = RunInfo(total=epochs + (self.controller.step if done is None else 0), epoch=1)
        # A checkpoint may be older than the variable, which an interrupted run went on writing.
        records = [
            RateRecord(*each["lr"]) for each in ((saved, previous) if batches else (own,)) if each
        ]
        run = run.with_lr(
            lambda: self._own_rate([*records, *[self._variable.record] * bool(batches)])
        )
        self._host = KerasHost(lambda: self.model, self._on_restore, self._others.boards())
        self._host.is_mid_update = not self._fitted.built
        known = HostState(
            done, saved, previous, applied or None, not self._by_step, self._others.modes()
        )
        self._driver.start(self._host, run, known)
        self._variable.start()
        self._has_run, self._slot.loaded, self._slot.loaded_rate = True, None, None
        self._slot.live = lambda: self._state(updates)
        wanted = self._metrics.watched_at_each_update() if self._by_step else ()
        wants_loss = self._by_step and self._driver.watches_loss
        updates.start(wants_loss=wants_loss, wanted=wanted, on_logs=self._on_logs)
        self._driver.begin()
        self._held_saves, updates.is_halted = HeldSaves(self), self.controller.stopped
        if self._held_saves.can_hold or updates.is_halted:
            self._others.hold_saves(self._allows_save)
        self._host.write_to_boards("text", plan_config(self._driver), self.controller.step)

    def _state(self, updates: Updates) -> dict[str, Any]:
        return self._driver.state_dict(updates.batches_applied()) | {
            "lr": list(self._variable.record)
        }

    def _own_rate(self, records: list[RateRecord]) -> float:
        rate: float | None = self._first_rate
        if self._loaded_rate is not None and rate == self._loaded_rate.after:
            rate = self._loaded_rate.before
        if rate is None:
            raise ValueError(
                f"the plan uses `lr`, but an .h5 file holds only the last rate that was used "
                f"({self._first_rate:g}). Write the run's own rate as a number in the plan"
            )
        return self._variable.own_rate(rate, records)

    def _on_update(self, loss: float | None, skipped: bool) -> None:
        self._update_done(loss, skipped)
        self._fitted.stop_training |= self.controller.stopped

    def _on_logs(self, logs: dict[str, float]) -> None:
        self._take_logged(logs)
        self._fitted.stop_training |= self.controller.stopped

    def _on_restore(self) -> None:
        if self._variable.written is not None:  # The snapshot held an earlier rate.
            self._backend.set_rate(self._variable.written)
        if self._updates is not None:
            self._updates.count_afresh()

    def _run_hooks(self) -> None:
        """Between two executions, where the weights can be reached."""
        self._host.is_mid_update = not self._fitted.built
        self._driver.run_hooks()

    def _check_weights(self) -> None:
        """A rollback is served before a validation or an early stop judges the weights."""
        self._run_hooks()
        if self._held_saves.can_hold:
            self.safe_to_save()

    def _allows_save(self, saver: Any, save_later: Any) -> bool:
        if self._updates is None or self._updates.is_halted:
            return self._updates is None
        self._run_hooks()
        return self._held_saves.allows(saver, save_later)

    def _set_rate(self) -> None:
        self._run_hooks()
        if self._held_saves.can_hold:
            self._held_saves.catch_up()
        if (rate := self._variable.rate_to_write(self.controller)) is not None:
            self._backend.set_rate(rate)
        self._fitted.stop_training |= self.controller.stopped

    # tf-keras asks which hooks it needs to call.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def _batches_before_rollbacks(applied: int, state: State | None, per_update: int) -> int:
    """A rollback takes the optimizer's count back with it, though the plan and the data go on."""
    if state is None or state["unit"] != "step":
        return applied
    controller = state["controller"]
    has_rolled_back = any("rollback" in event for event in controller["events"])
    return max(applied, controller["step"] * per_update) if has_rolled_back else applied
