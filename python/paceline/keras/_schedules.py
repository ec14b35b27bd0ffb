"""Schedules in the two forms that Keras takes without a paceline callback."""

import functools
import sys
from types import ModuleType
from typing import Any

import keras
import numpy as np

from paceline._core import Schedule, sgdr
from paceline._driver.plans import ScheduleLike
from paceline._driver.tables import schedule_for_table, table_of
from paceline.keras._flavours import loaded_kerases

_ROUNDING = 1e-12  # A rate that is below 0 by less than this share of the peak is meant to be 0.


class LearningRateSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """An in-graph schedule: a table of steps 0..steps, whose last value holds.

    With `gradient_accumulation_steps=n`, Keras counts batches and not updates: pass
    `schedule(step // n)`, and `steps` in batches.

    It is saved as the schedule's text, so a model that has one loads only once `paceline.keras` is
    imported.

    Args:
        schedule: A schedule, its text or a number. In the text, `total` is `steps`.
        steps: The last step that the table holds, at most 2^24.

    >>> float(LearningRateSchedule("linear(1, 0, total)", steps=4)(1))
    0.75
    """

    __module__ = "paceline.keras"  # Saved models name it.

    pickled_class: type | None = None  # A class that is made for tf-keras cannot be pickled.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # tf-keras knows a schedule only by its own base class.
        plain: Any = cls
        return super().__new__(_for_both(plain) if "tf_keras" in sys.modules else plain)

    def __init__(self, schedule: ScheduleLike, steps: int) -> None:
        self.schedule: Schedule = schedule_for_table(schedule, steps)
        table = table_of(self.schedule, steps, "the paceline.keras.Scheduler callback")
        negative_steps = np.flatnonzero(table < -_ROUNDING * np.abs(table).max())
        if negative_steps.size:
            step = negative_steps[0]
            raise ValueError(
                f"the learning rate at step {step} must not be negative, got {table[step]:g}"
            )
        self.steps = len(table) - 1
        self._table = table.astype(np.float32)
        self._tensors: dict[str, Any] = {}  # The table, by backend.

    def __call__(self, step: Any) -> Any:
        step = getattr(step, "value", step) if isinstance(step, keras.Variable) else step
        tf = sys.modules.get("tensorflow")
        if tf is not None and (keras.backend.backend() == "tensorflow" or _is_tf(tf, step)):
            index = tf.minimum(tf.cast(step, tf.int64), self.steps)
            return tf.gather(self._tf_table(tf), index)
        index = keras.ops.cast(keras.ops.clip(step, 0, self.steps), "int32")
        if keras.backend.backend() == "torch":
            if "torch" not in self._tensors:
                self._tensors["torch"] = keras.ops.convert_to_tensor(self._table)
            return self._tensors["torch"].take(index.long())
        return keras.ops.take(keras.ops.convert_to_tensor(self._table), index)

    def _tf_table(self, tf: ModuleType) -> Any:
        """An eager tensor where there can be one, so that no traced graph holds a copy."""
        with tf.init_scope():
            if not tf.executing_eagerly():
                return tf.constant(self._table)
            if "tensorflow" not in self._tensors:
                self._tensors["tensorflow"] = tf.constant(self._table)
            return self._tensors["tensorflow"]

    def get_config(self) -> dict[str, Any]:
        return {"schedule": repr(self.schedule), "steps": self.steps}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.pickled_class or type(self), (self.schedule, self.steps)


def _is_tf(tf: ModuleType, step: object) -> bool:
    return isinstance(step, tf.Tensor | tf.Variable)


@functools.cache
def _for_both(plain: type) -> type:
    """A subclass that tf-keras takes for a schedule too."""
    base = sys.modules["tf_keras"].optimizers.schedules.LearningRateSchedule
    if issubclass(plain, base):
        return plain
    return type(
        plain.__name__, (plain, base), {"__module__": plain.__module__, "pickled_class": plain}
    )


# Under its bare name, which is what HDF5 files and the class for both flavours are saved with.
for _flavour in loaded_kerases():
    _flavour.utils.get_custom_objects()["LearningRateSchedule"] = LearningRateSchedule


class CosineLRSchedule:
    """SGDR by epoch, for `keras.callbacks.LearningRateScheduler`.

    It is `sgdr(..., inclusive=True)`: with the defaults, it restarts at epochs 51, 152 and 353.
    Unlike keras-transformer's class of this name, it keeps restarting when a period is fractional,
    never peaks below `lr_low`, and refuses shrinking periods.

    Args:
        lr_high: The first cycle's peak.
        lr_low: The rate at the end of each cycle.
        initial_period: The epochs from the first cycle's peak to its end.
        period_mult: The factor by which each period is longer than the last.
        high_lr_mult: The factor by which each peak is higher than the last.

    >>> [CosineLRSchedule(1.0, 0.0)(epoch) for epoch in (0, 50, 51)]
    [1.0, 0.0, 0.97]
    """

    __module__ = "paceline.keras"

    def __init__(
        self,
        lr_high: float,
        lr_low: float,
        initial_period: float = 50,
        period_mult: float = 2,
        high_lr_mult: float = 0.97,
    ) -> None:
        self.schedule = sgdr(
            lr_high,
            lr_low,
            initial_period,
            growth=period_mult,
            peak_decay=high_lr_mult,
            inclusive=True,
        )

    def __call__(self, epoch: float, lr: float | None = None) -> float:
        return self.get_lr_for_epoch(epoch)

    def get_lr_for_epoch(self, epoch: float) -> float:
        """The rate in this epoch, which counts from 0."""
        return self.schedule(epoch)
