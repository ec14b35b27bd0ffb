"""Finding out which updates `fit` really made, and with which losses.

Callbacks cannot tell, so the model's train function is wrapped for the length of a fit, and so is
the tracker that each batch's loss is handed to.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from paceline._driver.plans import LOSS
from paceline._support.patches import Patches
from paceline.keras import _internals
from paceline.keras._backends import Backend, Logs, Recording
from paceline.keras._batches import Batches, Loss, OnUpdate
from paceline.keras._drops import Drops
from paceline.keras._flavours import Model, is_tf_keras, keras_of


class Listener(NamedTuple):
    """What a fit wants to be told, right after each execution of the train function."""

    on_update: OnUpdate
    wants_loss: bool
    # It is told whether each batch's gradient was dropped, before its update. With None, none is.
    on_gradient: Callable[[bool], None] | None
    on_logs: Callable[[dict[str, float]], None]
    wanted_metrics: Collection[str]  # Those of them that have a value for each batch.


_NOBODY = Listener(lambda *_: None, False, None, lambda _: None, ())


class Updates:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.batches_per_update = getattr(backend.optimizer, "gradient_accumulation_steps", 0) or 1
        self.may_skip = backend.model.optimizer is not backend.optimizer  # It scales the loss.
        self.is_wrapping = False
        # The callback sets this before each execution. A fit that raises never unwraps, and what it
        # leaves behind must have no effect.
        self.expects_execution = False
        self.is_halted = False  # `fit` looks at `stop_training` only after an execution.
        self.latest_logs: Logs = {}  # The running means, which may still be on the device.

        self._model = backend.model
        self._batches_per_execution = _steps_per_execution(backend)
        self.most_per_execution = math.ceil(self._batches_per_execution / self.batches_per_update)
        self._listener = _NOBODY
        self._patches = Patches()
        self._recordings: dict[str, Recording] = {}
        self._drops: Drops | None = None
        self._is_in_execution = False
        self._tapped_metrics: set[str] = set()  # Plain means, whose batches' values are recorded.
        self._logged_metrics: set[str] = set()  # The others, which are taken from the logs.
        self._has_executed = False

        # `count_afresh` sets these.
        self._batches = Batches(self.batches_per_update, 0, _NOBODY.on_update)
        self._batches_applied = 0
        self._loss_scale = 1.0

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self.count_afresh()
        if self.is_wrapping:  # The trials of `tune` share one compiled step.
            return
        mean = keras_of(self._model).metrics.Mean
        means = {metric.name for metric in self._model.metrics if type(metric) is mean}
        self._tapped_metrics = means.intersection(listener.wanted_metrics)
        self._logged_metrics = set(listener.wanted_metrics) - means
        # In graph mode, a callback's logs do hold each batch's loss.
        if not _internals.is_in_graph_mode(self._model):
            self._wrap()

    def stop(self) -> None:
        self._patches.undo()

    def count_afresh(self) -> None:
        """The optimizer's count has jumped."""
        self._batches_applied = self.backend.batches_applied()
        self._loss_scale = self._read_loss_scale()
        on_update = self._listener.on_update
        self._batches = Batches(self.batches_per_update, self._batches_applied, on_update)

    def after_execution(self, logs: Logs) -> None:
        self.latest_logs = logs
        is_one_batch = self._batches_per_execution == 1 and not self.may_skip
        count = 1 if is_one_batch else self._count_new_batches()
        losses = self._latest_losses(logs) if self._listener.wants_loss else []
        on_gradient = self._listener.on_gradient
        if on_gradient is not None and self._drops is not None and self._drops.checks_gradients:
            self._batches.add_checked(count, losses, self._drops.latest(), on_gradient)
        else:
            self._batches.add(count, losses, may_skip=self.may_skip)
        if not self._has_executed:
            self._has_executed = True
            # Any other tracker gives only its result over the epoch so far.
            self._logged_metrics = {
                name
                for name in self._logged_metrics
                if name in logs and not _is_tracked(self._model, name)
            }
        if self._logged_metrics or self._tapped_metrics:
            self._listener.on_logs(self._latest_metrics(logs))

    def _wrap(self) -> None:
        names = self._tapped_metrics | ({LOSS} if self._listener.wants_loss else set())
        for name in names:
            recording = self.backend.start_recording(self._batches_per_execution, self._patches)
            self._recordings[name] = recording
            record = functools.partial(self._record_in_training, recording)
            _internals.tap_trackers(self._model, name, record, self._patches)
        if self._listener.on_gradient is not None:
            size = self._batches_per_execution
            self._drops = Drops(self.backend, size, lambda: self._is_in_execution, self._patches)
        changes_step = bool(names) or self._drops is not None
        if changes_step:
            self._model.make_train_function(force=True)  # An earlier trace would not record.
        _internals.wrap_train_function(
            self._model, self._execute, self._patches, must_trace_again=changes_step
        )
        self.is_wrapping = True

    def _record_in_training(self, recording: Recording, value: object, weight: object) -> None:
        if self._is_in_execution:  # A validation uses the same tracker.
            recording.record(value, weight)

    def _execute(self, train: Callable[..., object], *arguments: object) -> object:
        if not self.expects_execution:
            return train(*arguments)
        self.expects_execution = False
        if self.is_halted:
            return self.backend.result_of_no_update(arguments)
        self._is_in_execution = True
        try:
            result = train(*arguments)
        finally:
            self._is_in_execution = False
        self.after_execution(self.backend.logs_from(result))
        return result

    def _count_new_batches(self) -> int:
        applied = self.backend.batches_applied()
        loss_scale = self._read_loss_scale()
        halvings = max(round(math.log2(self._loss_scale / loss_scale)), 0)
        count = max(applied - self._batches_applied - halvings, 0)
        self._batches_applied = applied
        self._loss_scale = loss_scale
        return count

    def _read_loss_scale(self) -> float:
        """tf-keras counts skipped updates too, and halves its scale for each. Keras 3 does not."""
        if not (self.may_skip and is_tf_keras(self._model)):
            return 1.0
        return float(self.backend.read(self._model.optimizer.loss_scale))

    def _recorded(self, name: str) -> list[Loss]:
        return self._recordings[name].read() if name in self._recordings else []

    def _latest_losses(self, logs: Logs) -> list[Loss]:
        losses = self._recorded(LOSS)
        if losses and losses[-1] is not None:
            return losses
        return [float(logs[LOSS])] if LOSS in logs else []  # A `train_step` may report its own.

    def _latest_metrics(self, logs: Logs) -> dict[str, float]:
        metrics = {name: float(logs[name]) for name in self._logged_metrics if name in logs}
        for name in self._tapped_metrics:
            values = self._recorded(name)
            if values and values[-1] is not None:
                metrics[name] = values[-1]
        return metrics


def _steps_per_execution(backend: Backend) -> int:
    steps = getattr(backend.model, "steps_per_execution", None)
    return int(backend.read(steps)) if hasattr(steps, "numpy") else steps or 1


def _is_tracked(model: Model, name: str) -> bool:
    """A compiled metric is logged with its output's name before its own."""
    is_compiled = any(name.endswith(metric.name) for metric in _internals.compiled_metrics(model))
    return is_compiled or any(name == metric.name for metric in model.metrics)
