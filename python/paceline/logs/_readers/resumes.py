"""Which values a resumed run went back over."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._support.text import escape_for_terminal, list_names
from paceline.logs._log import Steps, Unit
from paceline.logs._names import is_held_out
from paceline.logs._readers.columns import Rows, warn

_Kept = NDArray[np.bool_] | slice
_Index = _Kept | NDArray[np.intp]


class Resumes:
    """Is shown each series of a log in turn, with the one named `loss` first."""

    def __init__(self, restarts: list[int], loss: str | None, counters: list[str]) -> None:
        self._restarts, self._loss, self._counters = restarts, loss, counters
        self._training: _Training | None = None
        self.dropped: dict[str, int] = {}

    def surviving(self, name: str, rows: Rows, steps: Steps, unit: Unit) -> _Index:
        """What to index the series with."""
        lost, late = np.zeros((2, len(rows)), np.bool_)
        if self._training is not None:
            lost = self._training.abandoned(rows, steps, unit)
            if is_held_out(name):
                late[~lost] = self._training.looking_back(rows[~lost], steps[~lost])
            if late.any():
                warn(
                    f"line {rows[late][0]} has {escape_for_terminal(name)!r} for an earlier step, "
                    "after training had ended, and is left out"
                )
        kept: _Index
        if lost.any() or late.any():
            left = np.flatnonzero(~(lost | late))
            kept = left[_surviving(rows[left], steps[left], self._restarts)]
        else:
            kept = own = _surviving(rows, steps, self._restarts)
            if name == self._loss:
                self._training = _Training(rows, steps, unit, own)
                self._restarts = sorted(self._restarts + self._training.restarts())
        if (count := len(rows) - int(late.sum()) - len(rows[kept])) and name not in self._counters:
            self.dropped[name] = count
        return kept

    def warn(self) -> None:
        if most := max(self.dropped.values(), default=0):
            warn(
                f"the steps rewind, as after a resume, so the later values win: up to {most} "
                f"earlier ones are dropped from {list_names(self.dropped)}"
            )


def _surviving(rows: Rows, steps: Steps, restarts: list[int]) -> _Kept:
    """Which values a resumed run did not go back over, in the order of their steps."""
    back, same = steps[1:] < steps[:-1], steps[1:] == steps[:-1]
    if np.all(back | same) and np.count_nonzero(back) >= 2:  # Sorted with the newest first.
        return slice(None, None, -1)
    # A step that is repeated only across a resume was done again.
    if restarts and same.any() and np.all(np.diff(np.searchsorted(restarts, rows))[same] > 0):
        back |= same
    if not back.any():
        return slice(None)
    return np.asarray(steps < _least_from(np.append(np.where(back, steps[1:], np.inf), np.inf)))


class _Training(NamedTuple):
    """The training loss. A rarer series cannot show by itself where the run was resumed."""

    rows: Rows
    steps: Steps
    unit: Unit
    kept: _Kept

    def restarts(self) -> list[int]:
        """The rows on both sides of each resume, since either run may evaluate between them."""
        if isinstance(self.kept, slice):
            return []
        last = np.flatnonzero(~self.kept[:-1] & (self.steps[1:] <= self.steps[:-1]))
        return [*self.rows[last].tolist(), *self.rows[last + 1].tolist()]

    def abandoned(self, rows: Rows, steps: Steps, unit: Unit) -> NDArray[np.bool_]:
        """Which values are beside a dropped loss, or follow one and are past the resumed step."""
        if isinstance(self.kept, slice):
            return np.zeros(len(rows), np.bool_)
        before = np.maximum(np.searchsorted(self.rows, rows, "right") - 1, 0)
        resumed_at = np.append(_least_from(self.steps), np.inf)[before + 1]
        reached = steps if unit == self.unit else self.steps[before]
        is_past = (rows > self.rows[before]) & (reached > resumed_at) & (unit != "positions")
        return np.asarray(~self.kept[before] & ((rows == self.rows[before]) | is_past))

    def looking_back(self, rows: Rows, steps: Steps) -> NDArray[np.bool_]:
        """Which values are of an earlier checkpoint, evaluated again once training had ended."""
        found = np.zeros(len(rows), np.bool_)
        first = int(np.searchsorted(rows, self.rows[-1], "right"))
        if first and self.steps[0] <= self.steps[-1] and steps[-1] <= steps[first - 1]:
            found[first:] = steps[first:] < np.maximum.accumulate(steps[first - 1 : -1])
        return found


def _least_from(steps: Steps) -> Steps:
    return np.minimum.accumulate(steps[::-1])[::-1]
