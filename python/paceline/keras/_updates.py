"""Finding out which updates `fit` really made, and with which losses.

Callbacks cannot tell: they are called once per execution, perhaps from another thread, and with a
running mean. So the model's train function is wrapped for the length of a fit, and so is the
tracker that each batch's loss is handed to.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from paceline._driver.batches import Batches
from paceline.keras._backends import Backend, Recording
from paceline.keras._flavours import is_tf_keras, keras_of


class Updates:
    """Calls `on_update(loss, skipped)` for each update, right after the execution that made it."""

    def __init__(self, backend: Backend, on_update: Callable[[float | None, bool], None]) -> None:
        self._backend, self._model, self._on_update = backend, backend.model, on_update
        optimizer = self._model.optimizer
        self.batches_per_update = getattr(backend.optimizer, "gradient_accumulation_steps", 0) or 1
        self.may_skip = optimizer is not backend.optimizer
        size = getattr(self._model, "steps_per_execution", None)
        self._per_execution = int(backend.read(size)) if hasattr(size, "numpy") else size or 1
        self._recording = False
        self._undo: list[Callable[[], None]] = []
        # Set before each execution. A fit that raises never unwraps, and must leave no effect.
        self.expected = False
        self.is_wrapping = False
        self.is_halted = False  # `fit` looks at `stop_training` only after an execution.

    def batches_applied(self) -> int:
        """By the optimizer's own count, which accumulation does not divide."""
        optimizer = self._backend.optimizer
        counter = getattr(optimizer, "_iterations", None)
        return int(self._backend.read(optimizer.iterations if counter is None else counter))

    def count_afresh(self) -> None:
        self._applied, self._loss_scale = self.batches_applied(), self._read_loss_scale()
        self._batches = Batches(self.batches_per_update, self._applied, self._on_update)

    def start(
        self,
        *,
        wants_loss: bool,
        wanted: Collection[str],
        on_logs: Callable[[dict[str, float]], None],
    ) -> None:
        """`on_logs` is given those of the `wanted` metrics that have a value for each batch."""
        self._wants_loss, self._on_logs = wants_loss, on_logs
        self._recordings: dict[str, Recording] = {}
        self._is_first = True
        mean = keras_of(self._model).metrics.Mean
        means = {each.name for each in self._model.metrics if type(each) is mean}
        self._tapped, self._others = means & {*wanted}, {*wanted} - means
        self.count_afresh()
        if hasattr(self._model, "_make_train_function"):
            return  # TensorFlow 1 graph mode, where a callback's logs do hold each batch's loss.
        if left_behind := getattr(self._model.train_function, "paceline_updates", None):
            left_behind.stop()
        for name in {*self._tapped, *["loss"] * wants_loss}:
            self._tap_trackers(name)
        if self._recordings:
            self._model.make_train_function(force=True)  # An earlier trace would not record.
        self._wrap_train_function()
        self.is_wrapping = True

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()

    def after_execution(self, logs: Any) -> None:
        batches = self._count_new_batches() if self._per_execution > 1 or self.may_skip else 1
        latest = self._latest_losses(logs) if self._wants_loss else []
        self._batches.add(batches, latest, may_skip=self.may_skip)
        if self._is_first:  # Other trackers give only their result over the epoch so far.
            self._is_first = False
            self._others = {
                name for name in self._others if name in logs and not _is_tracked(self._model, name)
            }
        if self._others or self._tapped:
            own = {name: float(logs[name]) for name in self._others if name in logs}
            last = {name: each for name in self._tapped for each in self._latest(name)[-1:]}
            self._on_logs(own | {name: each for name, each in last.items() if each is not None})

    def _count_new_batches(self) -> int:
        before, self._applied = self._applied, self.batches_applied()
        scale, self._loss_scale = self._loss_scale, self._read_loss_scale()
        skipped = max(round(math.log2(scale / self._loss_scale)), 0)
        return max(self._applied - before - skipped, 0)

    def _read_loss_scale(self) -> float:
        """tf-keras counts skipped updates too, and halves its scale for each. Keras 3 does not."""
        if not (self.may_skip and is_tf_keras(self._model)):
            return 1.0
        return float(self._backend.read(self._model.optimizer.loss_scale))

    def _latest(self, name: str) -> list[float | None]:
        return self._recordings[name].read() if name in self._recordings else []

    def _latest_losses(self, logs: Any) -> list[float | None]:
        latest = self._latest("loss")
        if latest and latest[-1] is not None:
            return latest
        return [float(logs["loss"])] if "loss" in logs else []  # A train_step may report its own.

    def _wrap_train_function(self) -> None:
        model, train = self._model, self._model.train_function

        def train_function(*arguments: Any) -> Any:
            if not self.expected:
                return train(*arguments)
            if self.is_halted:
                self.expected = False
                return self._backend.result_of_no_update(arguments)
            self.expected, self._recording = False, True
            try:
                result = train(*arguments)
            finally:
                self._recording = False
            self.after_execution(self._backend.logs_from(result))
            return result

        def unwrap() -> None:
            if model.train_function is train_function:
                model.train_function = None if self._recordings else train

        vars(train_function)["paceline_updates"] = self
        model.train_function = train_function
        self._undo.append(unwrap)

    def _tap_trackers(self, name: str) -> None:
        recording = self._recordings[name] = self._backend.start_recording(self._per_execution)
        self._undo.append(recording.stop)
        trackers = [metric for metric in self._model.metrics if metric.name == name]
        if name == "loss" and is_tf_keras(self._model):  # Not listed before the first step.
            trackers.append(self._model.compiled_loss._total_loss_mean)
        for tracker in {id(each): each for each in trackers}.values():
            self._tap(tracker, recording.record)

    def _tap(self, tracker: Any, record: Callable[[Any, Any], None]) -> None:
        update_state = tracker.update_state

        def recording_update_state(values: Any, sample_weight: Any = None) -> Any:
            if self._recording:  # Validation uses the same tracker.
                record(values, 1 if sample_weight is None else sample_weight)
            return update_state(values, sample_weight=sample_weight)

        vars(tracker)["update_state"] = recording_update_state
        self._undo.append(lambda: vars(tracker).update(update_state=update_state))


def _is_tracked(model: Any, name: str) -> bool:
    """Keras 3 holds the compiled metrics in one, and puts an output's name before theirs."""
    compiled = getattr(getattr(model, "_compile_metrics", None), "metrics", ())
    is_compiled = any(name.endswith(each.name) for each in compiled)
    return is_compiled or any(name == each.name for each in model.metrics)
