"""A logged series, together with the direction in which it improves."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Steps = NDArray[np.int64] | NDArray[np.float64]
# What steps count. "positions" means that the log has no counter, so its values are numbered.
Unit = Literal["steps", "epochs", "positions"]
Mode = Literal["min", "max"]  # Whether lower or higher is better.

# Values are clipped to this size before statistics are taken, so that no square overflows.
_LARGEST_VALUE = 1e150


class Curve(NamedTuple):
    """The values of one metric, at steps that never decrease."""

    name: str
    steps: Steps
    values: Floats
    unit: Unit
    mode: Mode

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes lower values better."""
        return 1 if self.mode == "min" else -1

    def step(self, index: int) -> float:
        """Return the step at an index, as a Python int or float."""
        step: float = self.steps[index].item()
        return step

    def best_index(self) -> int:
        """Return the index of the best value. All the values must be finite."""
        return int(np.argmin(self.sign * self.values))

    def finite(self) -> "Curve":
        """Return the curve without its NaN and infinite values."""
        is_finite = np.isfinite(self.values)
        if is_finite.all():
            return self
        return self._replace(steps=self.steps[is_finite], values=self.values[is_finite])


def clip_huge(values: Floats) -> Floats:
    """Return the values, limited to a size at which their sums and squares cannot overflow."""
    return np.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE)


def latest_indices(steps: Steps, wanted: Steps) -> Indices:
    """For each wanted step, return the index of the last of `steps` that is no later, or else 0."""
    return np.maximum(np.searchsorted(steps, wanted, side="right") - 1, 0)


def shares_of_peak(rates: Floats) -> Floats | None:
    """Return learning rates as shares of the highest, or None if no rate is above 0."""
    peak = rates.max(initial=0)
    if not peak > 0:
        return None
    return np.asarray(np.maximum(rates, 0) / peak)
