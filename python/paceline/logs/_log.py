"""What a log holds, once it is read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._text import inert, listing


class Series(NamedTuple):
    steps: NDArray[np.int64] | NDArray[np.float64]
    values: NDArray[np.float64]
    # The longest few of its values as the file spelled them, which keeps their trailing zeros.
    # None where the file held binary numbers or JSON.
    spellings: list[str] | None


class UnknownNameError(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])


class Log:
    """Named series of numbers. `paceline.logs.read` makes one."""

    def __init__(self, series: dict[str, Series], step_name: str | None) -> None:
        self._series, self._step_name = series, step_name

    @property
    def names(self) -> list[str]:
        """The series, in the file's order, without the one that gives the steps."""
        return [name for name in self._series if name != self._step_name]

    def series(
        self, name: str
    ) -> tuple[NDArray[np.int64] | NDArray[np.float64], NDArray[np.float64]]:
        """The steps and the values under `name`, in any letter case. Whole steps are int64."""
        found = self._series[self._spelling_of(name)]
        return found.steps.copy(), found.values.copy()

    def _spelling_of(self, name: str) -> str:
        if name in self._series:
            return name
        alike = [own for own in self._series if own.casefold() == str(name).strip().casefold()]
        if len(alike) != 1:
            names = listing(self.names)
            raise UnknownNameError(f"the log has no series {inert(name)!r}. It has: {names}")
        return alike[0]

    def __repr__(self) -> str:
        return f"<Log of {listing(self.names)}>"
