"""A callback that drives an optimizer's rate from a plan."""

import json
import warnings
from typing import Any

import keras

from paceline._arguments import one_of
from paceline._core import Controller
from paceline._driver import LOSS, ControlPath, Driver, Plan
from paceline._stored import check_version, field
from paceline.keras._backends import backend_for
from paceline.keras._flavours import has_settable_rate, keras_of
from paceline.keras._saved_state import run_before_savers, slot_of
from paceline.keras._updates import Updates

_VERSION = 1


class Scheduler(keras.callbacks.Callback):
    """Set the rate from a plan, feed its rules, and stop `fit` when it says so.

    Args:
        plan: A schedule, its text, a number or a `Controller`.
        unit: What the plan's step counts. With "step", real updates, and rules on the loss get each
            update's own loss. With "epoch", epochs, and they get each epoch's mean. Rules on other
            metrics get the logged value of that name at each epoch's end.
        control_file: A file of orders, as `paceline.ControlFile` reads.
    """

    __module__ = "paceline.keras"

    async_safe = True  # Nothing that needs order is done in on_train_batch_end.
    _supports_tf_logs = True
    _chief_worker_only = None

    def __init__(self, plan: Plan, *, unit: str = "step", control_file: ControlPath = None) -> None:
        super().__init__()
        self._by_step = one_of("unit", unit, "step", "epoch") == "step"
        self._driver = Driver(plan, control_file)
        self._unused = self.controller.state_dict()
        self._has_run = False

    @property
    def controller(self) -> Controller:
        return self._driver.controller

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
        self._updates: Updates | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._assigned: float | None = None  # Another callback may have changed the rate.
        if self._updates is None:  # Not in on_train_begin, where a backup may yet be restored.
            wants_loss = self._by_step and self._driver.watches_loss
            self._updates = Updates(self._backend, wants_loss, self._on_update)
            self._resume(epoch, self._updates)
            self._updates.start()
        self._set_rate()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._set_rate()
        if self._updates is not None:
            self._updates.expected = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._updates is not None and not self._updates.is_wrapping:
            self._updates.after_execution(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        if not self._by_step:
            if self._driver.watches_loss and LOSS not in logs:
                raise ValueError("rules watch the loss, but the epoch's logs have no 'loss'")
            self.controller.advance(logs.get(LOSS))
        for name, value in self._driver.watched(logs).items():
            self.controller.observe(name, value)
        logs["learning_rate"] = self._assigned
        self._settle()

    def on_train_end(self, logs: Any = None) -> None:
        if self._updates is not None:
            self._updates.stop()

    def _on_update(self, loss: float | None) -> None:
        if self._by_step:
            self.controller.advance(loss)
            self._settle()

    def _settle(self) -> float:
        rate = self._driver.settle()
        if self.controller.stopped:
            self._fitted.stop_training = True
        return rate

    def _set_rate(self) -> None:
        if (rate := self._settle()) != self._assigned:
            self._backend.set_rate(rate)
            self._assigned = rate

    def _resume(self, epoch: int, updates: Updates) -> None:
        controller, batches = self.controller, updates.batches_applied()
        is_new_run = epoch == 0 and (batches == 0 or not (self._by_step or self._has_run))
        knows_place = controller.step > 0 and self._slot.loaded is None
        saved = None if is_new_run or knows_place else self._saved_state(batches)
        if saved is not None:
            self._driver.load(saved)
        elif is_new_run:
            if self._has_run:
                self._driver.load(self._unused)
        elif controller.step == 0:
            if controller.rules:
                warnings.warn(
                    "The run resumes, but the model holds no paceline state, so earlier cuts are "
                    "lost. Save it as .keras, and import paceline.keras before loading it",
                    stacklevel=1,
                )
            # A model that was loaded without its optimizer has only the epoch to go by.
            batches = batches or epoch * (self.params.get("steps") or 0)
            if self._by_step:
                controller.seek(batches // updates.batches_per_update)
        if not self._by_step and epoch > 0:
            controller.seek(epoch)
        self._has_run = True
        self._slot.loaded, self._slot.live = None, lambda: self._state(updates)

    def _state(self, updates: Updates) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "unit": "step" if self._by_step else "epoch",
            "batches": updates.batches_applied(),
            "controller": self.controller.state_dict(),
        }

    def _saved_state(self, batches: int) -> dict[str, Any] | None:
        """The model's state, unless it is that of another run, whose weights were only borrowed."""
        if not (text := self._slot.serialize()):
            return None
        state = json.loads(text)
        check_version(state, _VERSION)
        same_unit = (field(state, "unit", str) == "step") == self._by_step
        same_run = batches in (0, field(state, "batches", int))
        return field(state, "controller", dict) if same_unit and same_run else None

    # tf-keras asks which hooks it needs to call.
    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks
