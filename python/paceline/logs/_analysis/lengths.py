"""How long a run was meant to be, from its log or from its schedule."""

import numpy as np

from paceline._core import Schedule
from paceline._diagnosis.curve import Curve
from paceline.logs._log import Log

# A schedule is probed at step 0, and at four steps in each doubling up to 2**50.
_PROBES = np.unique(np.append(0, (2.0 ** np.arange(0, 50, 0.25)).round()))
_SETTLED_PROBES = 19  # A rate has settled only if it is the same at this many last probes.
# A rate that spends the last half of its decay within this share of the peak from its final value
# is an endless tail, as an exponential is, and does not show the run's length.
_TAIL_SHARE = 0.001


def known_length(log: Log, curve: Curve, schedule: Schedule | None) -> float | None:
    """Return the length that the trainer recorded, or else the end of the schedule's decay."""
    stated = log._lengths.get(curve.unit)
    if stated and stated >= curve.step(-1) - 1:
        return stated
    return None if schedule is None else length_of(schedule)


def length_of(schedule: Schedule) -> int | None:
    """Return the first step at which a decay has its final rate.

    It is None if the rate is level, or ends in a rise, an abrupt cut or an endless tail.
    """
    rates = schedule(_PROBES)
    final_rate = rates[-1]
    moving_probes = np.flatnonzero(rates != final_rate)
    if not np.isfinite(rates).all() or len(moving_probes) == 0:
        return None
    last_moving_probe = moving_probes[-1]
    if last_moving_probe >= len(_PROBES) - _SETTLED_PROBES:  # It never settles, as with a cycle.
        return None

    # Bisect for the first step at the final rate.
    moving_step = int(_PROBES[last_moving_probe])
    resting_step = int(_PROBES[last_moving_probe + 1])
    while resting_step - moving_step > 1:
        middle = (moving_step + resting_step) // 2
        if schedule(middle) == final_rate:
            resting_step = middle
        else:
            moving_step = middle

    def height_at(step: float) -> float:
        return float(schedule(step) - final_rate)

    ends_gradually = height_at(max(moving_step - 1, 0)) > height_at(moving_step) > 0
    is_endless_tail = height_at(resting_step / 2) <= _TAIL_SHARE * rates.max()
    return resting_step if ends_gradually and not is_endless_tail else None
