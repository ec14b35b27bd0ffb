"""A callback that drives an optimizer's rate from a plan."""

from typing import Any

import keras

from paceline._driver import migrations
from paceline._driver.adapter import Adapter
from paceline._driver.diagnostics import check_is_only_scheduler, refuse_other_schedule
from paceline._driver.driver import Driver
from paceline._driver.options import ControlPath, OnEvent, Options
from paceline._driver.plans import Plan, Rules
from paceline.deadline import Deadline
from paceline.keras import _internals
from paceline.keras._backends import backend_for
from paceline.keras._fit import Fit
from paceline.keras._flavours import Model
from paceline.keras._host import KerasHost
from paceline.keras._other_callbacks import OtherCallbacks
from paceline.keras._saved_state import slot_of
from paceline.keras._start import RateAtTrainBegin, start_of_fit
from paceline.keras._updates import Updates
from paceline.snapshots import Snapshots

_Logs = dict[str, Any] | None


class Scheduler(Adapter, _internals.TfKerasCallbackFlags, keras.callbacks.Callback):
    """Set the rate from a plan, feed its rules, and stop `fit` when it says so.

    It assigns the rate when that changes, and at each epoch's start. Under `steps_per_execution`
    the rate changes once in an execution, and rules still get every loss. If loss scaling skips an
    update there, the non-finite losses are dropped first, and then the oldest. Rules on the loss
    cost one host read in each execution, and a new trace of the training step in each `fit`.

    Under a `Rollback`, the epoch's running means start again after a dropped update, a rollback or
    a lost trial, and so hold no NaN. If the epoch ends with a dropped update, or with old weights
    on trial, its logs are those from before, if it has any. A compiler may round the last bit of
    the checked step differently. With `unit="epoch"`, `controller.updates` and
    `Snapshots(every=...)` then count updates, and a deadline or a control file acts in mid-epoch.

    A backup that the guard has held back is made within the next epoch. On a resume, Keras trains
    that epoch again, so `total` grows by the repeated updates, with a warning.

    >>> callback = Scheduler("cosine(lr, 0, total, warmup=epoch)")

    Args:
        plan: A schedule, a number or a `Controller`; the text of one; or a function of the run.
            By default it is the optimizer's own rate.
        rules: More rules for the plan: a `Rule`, a list of them, or their text.
        unit: What the plan's step counts. With "step", real updates, and rules on the loss get each
            update's own loss. With "epoch", epochs, and they get each epoch's mean, except for
            the rules on blow-ups in a plan with a `Rollback`. Rules on other metrics get the logged
            value of that name at each epoch's end, or each update's own if `train_step` logs one.
        control_file: A file of orders, as `paceline.ControlFile` reads.
        rewarm: The steps of a `Rewarm`, if a resume finds that the plan has raised the rate.
        deadline: A `Deadline`, by which the run is to have cooled down and stopped.
        snapshots: How many `Snapshots` to keep for a `Rollback`, and how far apart.
        on_event: A function that is called with each `Event`.
        skip_non_finite: Whether to drop each update whose gradient is not finite, and count it in
            `skipped`. By default it does if the plan has a `Rollback`. It needs no snapshot.
    """

    __module__ = "paceline.keras"

    async_safe = True  # Nothing that needs order is done in `on_train_batch_end`.

    # A pickle holds none of these.
    _others: OtherCallbacks | None = None
    _rate_at_train_begin: RateAtTrainBegin | None = None  # Only until the first epoch begins.
    _fit: Fit | None = None  # The latest.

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
        skip_non_finite: bool | None = None,
    ) -> None:
        super().__init__()
        options = Options(
            rules=rules,
            unit=unit,
            control_file=control_file,
            rewarm=rewarm,
            deadline=deadline,
            snapshots=snapshots,
            on_event=on_event,
            skip_non_finite=skip_non_finite,
        )
        self._driver = Driver(plan, KerasHost, options)

    def __getstate__(self) -> dict[str, Any]:
        return {"_driver": self._driver}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._driver = migrations.upgraded_callback_pickle(state)["_driver"]

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        slot_of(model)  # It must exist before a backup is restored into it.
        self._others = OtherCallbacks(model)
        self._others.move_savers_behind(self)

    def on_train_begin(self, logs: _Logs = None) -> None:
        assert self._others is not None
        if self._fit is not None:  # An error may have ended the last fit.
            self._fit.close()
        check_is_only_scheduler(self._others.all(), Scheduler)
        model = self.model
        if not _internals.has_settable_rate(model.optimizer):
            raise TypeError(
                "this optimizer's learning rate cannot be set: build it with a number as its "
                "learning_rate, not a schedule (and K-FAC without adaptive=True)"
            )
        rate_setters = self._others.rate_setters()
        if rate_setters and not self._driver.has_plan:
            refuse_other_schedule(type(rate_setters[0]).__name__)
        shown_rate = backend_for(model).read_rate()
        self._rate_at_train_begin = RateAtTrainBegin(shown_rate, slot_of(model).loaded_rate)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        # A fit starts here and not in `on_train_begin`, after which a backup may be restored.
        if self._rate_at_train_begin is not None:
            self._start_fit(epoch, self._rate_at_train_begin)
            self._rate_at_train_begin = None
        elif self._fit is not None:
            self._fit.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        assert self._fit is not None
        self._fit.begin_batch()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        assert self._fit is not None
        self._fit.end_batch(logs or {})

    def on_test_begin(self, logs: _Logs = None) -> None:
        if self._fit is not None and self._fit.is_open:
            self._fit.check_weights()

    def on_test_end(self, logs: _Logs = None) -> None:
        if self._fit is not None and self._fit.is_open:
            self._fit.end_validation()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        assert self._fit is not None
        self._fit.end_epoch({} if logs is None else logs)

    def on_train_end(self, logs: _Logs = None) -> None:
        if self._fit is not None and self._fit.is_open:
            self._fit.finish()

    def _start_fit(self, epoch: int, rate: RateAtTrainBegin) -> None:
        assert self._others is not None
        slot = slot_of(self.model)
        if slot.latest_fit is not None:  # An error may have ended another callback's fit.
            slot.latest_fit.close()
        updates = self._new_updates()
        earlier_overwrite = None if self._fit is None else self._fit.variable.overwrite
        start = start_of_fit(
            self._driver, updates, slot, self.params, epoch, rate, earlier_overwrite
        )
        self._fit = Fit(self._driver, lambda: self.model, updates, self._others, start)
        slot.latest_fit = self._fit
        slot.loaded = None
        slot.loaded_rate = None
        self._fit.begin()

    def _new_updates(self) -> Updates:
        return Updates(backend_for(self.model))
