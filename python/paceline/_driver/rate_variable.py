"""A host's one variable for the rate, as in Keras, tensorpack and TensorFlow 1."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paceline._core import Controller
from paceline._driver.diagnostics import warn_of_external_write


class RateRecord(NamedTuple):
    """What a state holds under "lr"."""

    own: float | None = None  # The rate that the program gave.
    written: float | None = None  # The last that a plan wrote over it.


class RateVariable:
    def __init__(self) -> None:
        self.record = RateRecord()
        self.written: float | None = None  # None if the variable may hold anything.
        self._has_warned = False

    def start(self) -> None:
        self.written, self._has_warned = None, False

    def rate_to_write(self, controller: Controller) -> float | None:
        """None if it is the one that was written last."""
        if (rate := controller.rate) == self.written:
            return None
        self.written, self.record = rate, RateRecord(self.record.own, rate)
        return rate

    def check_written(self, controller: Controller, read: Callable[[], float]) -> None:
        """If the variable has lost the rate that was written last, that is due again."""
        if self.written is None or math.isclose(read(), self.written, rel_tol=1e-5, abs_tol=1e-37):
            return
        self.written = None
        if not self._has_warned:
            self._has_warned = True
            warn_of_external_write(controller.step)

    def own_rate(self, current: float, records: Iterable[RateRecord]) -> float:
        """The rate that the program gave, which a plan's `lr` stands for.

        A variable that still holds what a plan wrote to it stands for the rate that it had then.
        """
        record = _record_of(current, records)
        own = float(f"{current:.7g}") if record is None else float(record.own or 0)  # From float32.
        self.record = self.record._replace(own=own)
        return own


def _record_of(rate: float, records: Iterable[RateRecord]) -> RateRecord | None:
    known = (each for each in records if each.own is not None and each.written is not None)
    return next((r for r in known if math.isclose(rate, r.written or 0, rel_tol=1e-6)), None)
