"""Which values a resumed run went back over."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.logs._log import Steps, Unit
from paceline.logs._readers.columns import Rows

Kept = NDArray[np.bool_] | slice


def surviving(rows: Rows, steps: Steps, restarts: list[int]) -> Kept:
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


class Abandoned(NamedTuple):
    """A training loss that rewinds. A rarer series may skip the steps that would show this."""

    rows: Rows
    steps: Steps
    unit: Unit
    kept: NDArray[np.bool_]

    def restarts(self) -> list[int]:
        return list(self.rows[1:][self.kept[1:] & ~self.kept[:-1]].tolist())

    def covers(self, rows: Rows, steps: Steps, unit: Unit) -> NDArray[np.bool_]:
        """Which values are beside a dropped loss, or follow one and are past the resumed step."""
        before = np.maximum(np.searchsorted(self.rows, rows, "right") - 1, 0)
        resumed_at = np.append(_least_from(self.steps), np.inf)[before + 1]
        is_past = (rows > self.rows[before]) & (steps > resumed_at) & (unit == self.unit)
        return np.asarray(~self.kept[before] & ((rows == self.rows[before]) | is_past))


def _least_from(steps: Steps) -> Steps:
    return np.minimum.accumulate(steps[::-1])[::-1]
