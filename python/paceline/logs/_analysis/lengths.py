"""The length of run that a schedule was written for."""

import numpy as np

from paceline._core import Schedule

_FAR = 2.0 ** np.arange(0, 50, 0.25)
_TAIL = 0.001  # Of the peak. A rate that is this near its rest for half of the way has no end.


def length_of(schedule: Schedule) -> int | None:
    """The step at which a decay comes to rest.

    None if there is none: the rate is level, or ends in a rise, an abrupt cut or an endless tail.
    """
    steps = np.unique(np.append(0, _FAR.round()))
    rates = schedule(steps)
    if not np.isfinite(rates).all() or not len(moving := np.flatnonzero(rates != rates[-1])):
        return None
    if moving[-1] > len(steps) - 20:  # It never settles, as a cycle does not.
        return None
    before, rest = int(steps[moving[-1]]), int(steps[moving[-1] + 1])
    while rest - before > 1:
        middle = (before + rest) // 2
        before, rest = (before, middle) if schedule(middle) == rates[-1] else (middle, rest)
    halfway, earlier, last = schedule([rest / 2, max(before - 1, 0), before]) - rates[-1]
    return rest if earlier > last > 0 and halfway > _TAIL * rates.max() else None
