"""The two of tensorpack's setters that differ here, with its signatures."""

import bisect
import math
from collections.abc import Iterable
from typing import Any

from tensorpack.callbacks import param as original
from tensorpack.utils import logger

from paceline._core import piecewise
from paceline.control_file import ControlFile


class ScheduledHyperParamSetter(original.ScheduledHyperParamSetter):
    """Set a value at each knot of `schedule`, and with interp="linear" between them too.

    Unlike the original, it resumes without replaying every earlier step, and keeps a scheduled 0.

    >>> callback = ScheduledHyperParamSetter("learning_rate", [(0, 0.1), (30, 0.01)])
    """

    def __init__(
        self,
        param: Any,
        schedule: Iterable[tuple[int, float]],
        interp: str | None = None,
        step_based: bool = False,
        set_at_beginning: bool = True,
    ) -> None:
        super().__init__(param, schedule, interp, step_based, set_at_beginning)
        self._points = [point for point, _ in self.schedule]
        self._line = piecewise(self.schedule) if interp and self.schedule else None

    def _get_value_to_set_at_point(self, point: int) -> float | None:
        """None leaves the value alone. Of two knots on one point, the first counts."""
        i = bisect.bisect_left(self._points, point)
        if i < len(self._points) and self._points[i] == point:
            return float(self.schedule[i][1])
        return self._line(point) if self._line is not None and 0 < i < len(self._points) else None

    def _check_value_at_beginning(self) -> None:
        point = self._current_point()
        due = self._get_value_to_set_at_point(point)
        if due is None and (passed := bisect.bisect_right(self._points, point)):
            latest = self._points[passed - 1]
            due = self._get_value_to_set_at_point(latest) if latest >= 0 else None
        # The original's absolute tolerance of 1e-8 would pass over a small rate, or a 0.
        if due is None or math.isclose(due, actual := self.param.get_value(), rel_tol=1e-5):
            return
        outcome = "setting it" if self._set_at_beginning else "leaving it"
        name = self.param.readable_name
        logger.warn(f"'{name}' is {actual:.7g}, where its schedule gives {due:.7g}: {outcome}.")
        if self._set_at_beginning:
            self.param.set_value(due)


class HumanHyperParamSetter(original.HumanHyperParamSetter):
    """Set a value from its `name: value` line in a file, which is read as a `ControlFile`.

    >>> from tensorpack.utils import logger
    >>> logger.set_logger_dir("run", "k")
    >>> callback = HumanHyperParamSetter("learning_rate")  # It reads run/hyper.txt.
    """

    def __init__(self, param: Any, file_name: str = "hyper.txt") -> None:
        super().__init__(param, file_name)
        self._file = ControlFile(self.file_name)

    def _get_value_to_set(self) -> float | None:
        values, name = self._file.values(), self.param.readable_name
        if values and name.lower() not in values:
            logger.warn(f"{self.file_name} has no line for '{name}'.")
        return values.get(name.lower())
