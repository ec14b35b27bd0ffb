"""The two of tensorpack's setters that differ here, with its signatures."""

import bisect
import math
from collections.abc import Iterable

from tensorpack.callbacks import param as original
from tensorpack.utils import logger

from paceline._core import piecewise
from paceline.control_file import ControlFile
from paceline.tensorpack import _internals


class ScheduledHyperParamSetter(original.ScheduledHyperParamSetter):
    """Set a value at each knot of `schedule`, and with interp="linear" between them too.

    Unlike the original, it resumes without replaying every earlier step, and keeps a scheduled 0
    and values below 1e-8.

    Args:
        param: A variable's name, or a `HyperParam`.
        schedule: The knots, as (epoch or step, value).
        interp: None, or "linear".
        step_based: Whether the knots count global steps, and not epochs.
        set_at_beginning: Whether to set the scheduled value when training starts, if it differs.

    >>> callback = ScheduledHyperParamSetter("learning_rate", [(0, 0.1), (30, 0.01)])
    """

    def __init__(
        self,
        param: str | original.HyperParam,
        schedule: Iterable[tuple[int, float]],
        interp: str | None = None,
        step_based: bool = False,
        set_at_beginning: bool = True,
    ) -> None:
        super().__init__(param, schedule, interp, step_based, set_at_beginning)
        _internals.check_scheduled_setter(self)
        self._points = [point for point, _ in self.schedule]
        self._line = piecewise(self.schedule) if interp and self.schedule else None

    def _get_value_to_set_at_point(self, point: int) -> float | None:
        """None leaves the value alone. Of two knots on one point, the first counts."""
        index = bisect.bisect_left(self._points, point)
        if index < len(self._points) and self._points[index] == point:
            return float(self.schedule[index][1])
        is_between_knots = 0 < index < len(self._points)
        return self._line(point) if self._line is not None and is_between_knots else None

    def _value_due_at(self, point: int) -> float | None:
        """The one that is set at this point, or else the last that was set before it."""
        value = self._get_value_to_set_at_point(point)
        passed_knots = bisect.bisect_right(self._points, point)
        if value is not None or not passed_knots:
            return value
        latest = self._points[passed_knots - 1]
        return self._get_value_to_set_at_point(latest) if latest >= 0 else None

    def _check_value_at_beginning(self) -> None:
        due = self._value_due_at(self._current_point())
        if due is None:
            return
        actual = self.param.get_value()
        # The original's absolute tolerance of 1e-8 would pass over a small rate, or a 0.
        if math.isclose(due, actual, rel_tol=1e-5):
            return
        outcome = "setting it" if self._set_at_beginning else "leaving it"
        name = self.param.readable_name
        logger.warn(f"'{name}' is {actual:.7g}, where its schedule gives {due:.7g}: {outcome}.")
        if self._set_at_beginning:
            self.param.set_value(due)


class HumanHyperParamSetter(original.HumanHyperParamSetter):
    """Set a value from its `name: value` line in a file, which is read as a `ControlFile`.

    Args:
        param: A variable's name, or a `HyperParam`.
        file_name: The file, in the logger's folder.

    >>> from tensorpack.utils import logger
    >>> logger.set_logger_dir("run", "k")
    >>> callback = HumanHyperParamSetter("learning_rate")  # It reads run/hyper.txt.
    """

    def __init__(self, param: str | original.HyperParam, file_name: str = "hyper.txt") -> None:
        super().__init__(param, file_name)
        self._file = ControlFile(self.file_name)

    def _get_value_to_set(self) -> float | None:
        values = self._file.values()
        name = self.param.readable_name
        if values and name.lower() not in values:
            logger.warn(f"{self.file_name} has no line for '{name}'.")
        return values.get(name.lower())
