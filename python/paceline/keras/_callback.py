"""A callback that drives an optimizer's rate from a plan."""

import json
from typing import Any

import keras

from paceline._driver import LOSS, ControlPath, Driver, EpochAdapter, Plan, Run
from paceline._driver.lengths import EvenEpochs
from paceline.deadline import Deadline
from paceline.keras._backends import backend_for
from paceline.keras._flavours import has_settable_rate, keras_of
from paceline.keras._host import KerasHost
from paceline.keras._saved_state import run_before_savers, slot_of
from paceline.keras._updates import Updates
from paceline.snapshots import Snapshots


class Scheduler(EpochAdapter, keras.callbacks.Callback):
    """Set the rate from a plan, feed its rules, and stop `fit` when it says so.

    >>> callback = Scheduler("cosine(lr, 0, total, warmup=epoch)")

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
        unit: What the plan's step counts. With "step", real updates, and rules on the loss get each
            update's own loss. With "epoch", epochs, and they get each epoch's mean. Rules on other
            metrics get the logged value of that name at each epoch's end.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        snapshots: How many `Snapshots` to keep for a `Rollback`, and how far apart.
    """

    __module__ = "paceline.keras"

    async_safe = True  # Nothing that needs order is done in on_train_batch_end.
    _supports_tf_logs = True
    _chief_worker_only = None
    _updates: Updates | None = None
    _has_run = _is_first_batch = False

    def __init__(
        self,
        plan: Plan,
        *,
        unit: str = "step",
        control_file: ControlPath = None,
        rewarm: int | None = None,
        deadline: Deadline | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"rewarm": rewarm, "deadline": deadline, "snapshots": snapshots}
        self._driver = Driver(plan, KerasHost, unit=unit, control_file=control_file, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {"_driver": self._driver, "_by_step": self._by_step}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._driver = state["_driver"]
        self._driver.unit = "step" if state["_by_step"] else "epoch"  # Format version 1 lacks it.

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._slot = slot_of(model)
        run_before_savers(self, keras_of(model))

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitted = self.model  # Unlike `model`, this does not sync JAX's state on each use.
        if not has_settable_rate(self._fitted.optimizer):
            raise TypeError(
                "this optimizer's learning rate cannot be set: build it with a number as its "
                "learning_rate, not a schedule (and K-FAC without adaptive=True)"
            )
        self._backend = backend_for(self._fitted)
        self._updates, self._first_rate = None, self._backend.read_rate()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._updates is None:  # Not in on_train_begin, where a backup may yet be restored.
            self._updates = Updates(self._backend, self._on_update)
            self._start(epoch, self._updates)
        else:
            self._driver.check_written(self._backend.read_rate)
        self._set_rate()
        self._is_first_batch = True

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._is_first_batch:  # A later callback may have begun the epoch with a write.
            self._is_first_batch = False
            self._driver.check_written(self._backend.read_rate)
        self._set_rate()
        if self._updates is not None:
            self._updates.expected = self._host.is_mid_update = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._updates is not None and not self._updates.is_wrapping:
            self._updates.after_execution(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._updates is not None:
            self._settle()  # A rollback is served before the weights are judged.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        used = self._driver.written
        self._settle()
        self._epoch_done(logs.get(LOSS))
        self._driver.evaluated(logs)
        self._driver.check_metrics()
        logs["learning_rate"] = used
        self._fitted.stop_training |= self._driver.stopped

    def on_train_end(self, logs: Any = None) -> None:
        if self._updates is not None:
            self._updates.stop()
        self._updates = None

    def _start(self, epoch: int, updates: Updates) -> None:
        batches, epochs = updates.batches_applied(), self.params["epochs"]
        done: int | None
        if self._by_step:
            each = EvenEpochs(
                self.params.get("steps"), updates.batches_per_update, updates.may_skip
            )
            run = each.run(
                epoch, epochs, batches, "The data has no length: give fit its steps_per_epoch"
            )
            done = each.updates_done(epoch, batches)
        else:
            done = epoch or (None if batches and self._has_run else 0)
            run = Run(total=epochs + (self.controller.step if done is None else 0), epoch=1)
        self._host = KerasHost(lambda: self.model, self._on_restore)
        self._driver.start(
            self._host,
            run,
            done,
            json.loads(self._slot.loaded or "null"),
            left=self._slot.live and self._slot.live(),
            mark=batches or None,
            follows=not self._by_step,
            read_rate=lambda: self._first_rate,
        )
        self._has_run = True
        self._slot.loaded = None
        self._slot.live = lambda: self._driver.state_dict(updates.batches_applied())
        updates.start(wants_loss=self._by_step and self._driver.watches_loss)
        self._driver.begin(has_weights=self._fitted.built)

    def _on_update(self, loss: float | None, skipped: bool) -> None:
        self._update_done(loss, skipped)
        if self._driver.stopped:
            self._fitted.stop_training = True

    def _on_restore(self) -> None:
        self._driver.written = None
        if self._updates is not None:
            self._updates.count_afresh()

    def _settle(self) -> None:
        self._host.is_mid_update = not self._fitted.built
        self._driver.settle()

    def _set_rate(self) -> None:
        self._host.is_mid_update = not self._fitted.built
        if (rate := self._driver.rate_to_write()) is not None:
            self._backend.set_rate(rate)
        if self._driver.stopped:
            self._fitted.stop_training = True

    # tf-keras asks which hooks it needs to call.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks
