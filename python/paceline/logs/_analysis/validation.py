"""The best value of a validation metric, and whether the run has overfitted since."""

from typing import NamedTuple

import numpy as np

from paceline.logs._analysis.curves import Curve, curve_of
from paceline.logs._log import Log, Unit

_LATEST = 3  # Evaluations that must all be worse, since one may be a fluke.
_DEVIATIONS = 4  # Of the noise.
_SHARE = 0.01  # Of the best value.


class Best(NamedTuple):
    metric: str
    step: float
    value: float
    unit: Unit  # Of its step, which may be an epoch while the loss counts steps.
    last: float


def best_of(log: Log, curve: Curve) -> Best:
    """The curve holds only finite values, but the last that was logged need not be one."""
    index = int(np.argmin(curve.sign * curve.values))
    value, last = curve.values[index].item(), curve_of(log, curve.name).values[-1].item()
    return Best(curve.name, curve.step(index), value, curve.unit, last)


def has_worsened(curve: Curve) -> bool:
    """Whether the latest evaluations are clearly worse than the best."""
    values = np.clip(curve.sign * curve.values, -1e150, 1e150)
    index = int(np.argmin(values))
    if len(values) - index <= _LATEST:
        return False
    # Second differences leave out the trend. For Gaussian noise their median is 1.65 deviations.
    noise = np.median(np.abs(np.diff(values[index // 2 :], 2))) / 1.65
    # The best of many values is partly luck, which its neighbours do not share.
    latest = values[-_LATEST:] - np.median(values[max(index - 1, 0) : index + 2])
    margin = max(_DEVIATIONS * noise, _SHARE * abs(values[index]))
    return bool(np.median(latest) > margin and latest.min() > margin / 2)
