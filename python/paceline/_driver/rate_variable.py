"""A framework's one variable for the rate, as in Keras, tensorpack and TensorFlow 1."""

import math
from collections.abc import Callable, Iterable

from paceline._core import Controller
from paceline._driver.diagnostics import warn_of_external_write
from paceline._driver.own_rate import Overwrite
from paceline._driver.stored import State


class RateVariable:
    """What one run has written to the variable. Writing is slow, so it is done only on a change."""

    def __init__(self, own_rate: float | None = None) -> None:
        self._own_rate = own_rate
        self.last_written: float | None = None
        self._still_holds_it = False
        self._has_warned = False

    @property
    def overwrite(self) -> Overwrite:
        """What a state stores under "lr"."""
        return Overwrite(self._own_rate, self.last_written)

    def rate_to_write(self, controller: Controller) -> float | None:
        """The plan's rate, which the caller must write, or None if the variable has it already."""
        rate = controller.rate
        if self._still_holds_it and rate == self.last_written:
            return None
        self.last_written = rate
        self._still_holds_it = True
        return rate

    def check_for_external_write(self, controller: Controller, read: Callable[[], float]) -> None:
        """If something else has written to the variable, warn, and have the rate written again."""
        if not self._still_holds_it or self.last_written is None:
            return
        if math.isclose(read(), self.last_written, rel_tol=1e-5, abs_tol=1e-37):
            return
        self._still_holds_it = False
        if not self._has_warned:
            self._has_warned = True
            warn_of_external_write(controller.step)


def overwrites_in(states: Iterable[State | None]) -> list[Overwrite]:
    """What the plans of these earlier runs wrote, where they knew the rate that they replaced."""
    overwrites = [Overwrite(*state["lr"]) for state in states if state]
    return [overwrite for overwrite in overwrites if overwrite.own is not None]


def from_float32(rate: float) -> float:
    """The short decimal that a rate was before a variable rounded it."""
    return float(f"{rate:.7g}")
