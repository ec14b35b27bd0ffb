"""Comparing logged rates with a schedule, to the precision that the log printed."""

from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._core import Schedule
from paceline.logs._log import Series

OFFSETS = (0, -1, 1)
_UNITS = 0.6  # Of the last printed digit: a half for rounding, and a little for the trainer's own.
_FLOAT32 = 2.0**-22  # Many trainers work out the rate in float32.


class Difference(NamedTuple):
    step: float
    logged: float
    expected: float


class Verdict(NamedTuple):
    offset: int  # The value logged at step t is compared with the schedule at t + offset.
    first_difference: Difference | None


def check(rates: Series, schedule: Schedule) -> Verdict:
    """The first offset that fits, or else the one that fits for longest."""
    best, furthest = Verdict(0, None), -1
    for offset in OFFSETS:
        try:
            expected = schedule(np.maximum(rates.steps + offset, 0))
        except ValueError:  # The schedule has no value at some step.
            if offset == OFFSETS[-1] and furthest < 0:
                raise
            continue
        wrong = np.flatnonzero(~(np.abs(rates.values - expected) <= tolerances(rates, expected)))
        if not len(wrong):
            return Verdict(offset, None)
        if (i := wrong[0]) > furthest:
            difference = Difference(
                rates.steps[i].item(), rates.values[i].item(), expected[i].item()
            )
            best, furthest = Verdict(offset, difference), i
    return best


def tolerances(rates: Series, expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far each logged value may be from what is expected."""
    slack = _FLOAT32 * (np.abs(expected) + np.abs(expected).max() / 4)
    return np.asarray(_UNITS * _last_digit(rates) + slack)


def _last_digit(rates: Series) -> NDArray[np.float64]:
    """The size of each value's last digit, whether the log fixed its decimals or its digits."""
    sizes = np.abs(np.nan_to_num(rates.values, posinf=0, neginf=0))
    distinct = np.unique(sizes[sizes > 0])
    texts = [repr(size) for size in distinct[:: len(distinct) // 1000 + 1].tolist()]
    digits, last_place = 0, 0
    for text in texts + (rates.spellings or []):
        try:
            _, figures, exponent = Decimal(text).as_tuple()
        except InvalidOperation:
            continue
        if isinstance(exponent, int):
            digits, last_place = max(digits, len(figures)), min(last_place, exponent)
    # A rate such as 1e-04 or 0.1 is round because someone chose it, not because it was rounded.
    if digits <= 1 and not (len(distinct) > 2 and "e" not in "".join(rates.spellings or "e")):
        return np.zeros(len(sizes))
    with np.errstate(divide="ignore"):
        by_digits = 10.0 ** (np.floor(np.log10(sizes)) - digits + 1)
    return np.asarray(np.maximum(by_digits, 10.0**last_place))
