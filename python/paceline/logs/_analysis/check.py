"""Comparing logged rates with a schedule, to the precision that the log printed."""

from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np

from paceline._core import Schedule
from paceline._diagnosis.curve import Floats, Steps
from paceline.logs._log import Series

# The rate logged at step t is compared with the schedule at t plus each of these, in turn.
OFFSETS = (0, -1, 1)
# A value may be off by this much of its last printed digit: a half for rounding, and a little for
# the trainer's own arithmetic.
_LAST_DIGIT_TOLERANCE = 0.6
_FLOAT32_TOLERANCE = 2.0**-22  # Many trainers work out the rate in float32.
_MOST_VALUES_SPELLED = 1000  # The printed precision is judged from about this many values.


class Difference(NamedTuple):
    """A step at which the logged rate is not the schedule's."""

    step: float
    logged: float
    expected: float


class Comparison(NamedTuple):
    """The result of `compare_rates`. The rates match if there is no `first_difference`."""

    offset: int  # The rate logged at step t was compared with the schedule at t + offset.
    first_difference: Difference | None


def compare_rates(rates: Series, schedule: Schedule) -> Comparison:
    """Compare at the first offset that fits, or else at the one that fits for longest."""
    best = None
    longest_match = -1
    for offset in OFFSETS:
        try:
            expected = rates_at_offset(schedule, rates.steps, offset)
        except ValueError:  # The schedule has no value at some step.
            if offset == OFFSETS[-1] and best is None:
                raise
            continue
        matches = np.abs(rates.values - expected) <= rate_tolerances(rates, expected)
        if matches.all():
            return Comparison(offset, first_difference=None)
        index = int(matches.argmin())
        if index > longest_match:
            longest_match = index
            difference = Difference(
                step=rates.steps[index].item(),
                logged=rates.values[index].item(),
                expected=expected[index].item(),
            )
            best = Comparison(offset, difference)
    assert best is not None
    return best


def rates_at_offset(schedule: Schedule, steps: Steps, offset: int) -> Floats:
    """Return what a trainer would log at these steps, if it logs the rate `offset` steps ahead."""
    return np.asarray(schedule(np.maximum(steps + offset, 0)))


def rate_tolerances(rates: Series, expected: Floats) -> Floats:
    """Return how far each logged value may be from what is expected."""
    # A rate near 0 is often a difference of larger numbers, and so has a part of their error.
    float32_error = _FLOAT32_TOLERANCE * (np.abs(expected) + np.abs(expected).max() / 4)
    return np.asarray(_LAST_DIGIT_TOLERANCE * _last_digit_sizes(rates) + float32_error)


def _last_digit_sizes(rates: Series) -> Floats:
    """Return the size of each value's last digit, whether the log fixed its decimals or digits."""
    sizes = np.abs(np.nan_to_num(rates.values, posinf=0, neginf=0))
    distinct = np.unique(sizes[sizes > 0])
    sample = distinct[:: len(distinct) // _MOST_VALUES_SPELLED + 1]
    spellings = rates.spellings or []
    digits, last_place = _printed_precision([*map(repr, sample.tolist()), *spellings])

    # A rate such as 1e-04 or 0.1 is round because someone chose it, not because it was rounded.
    # Only several such values that are printed with fixed decimals show rounding.
    has_fixed_decimals = bool(spellings) and "e" not in "".join(spellings)
    if digits <= 1 and not (len(distinct) > 2 and has_fixed_decimals):
        return np.zeros(len(sizes))
    with np.errstate(divide="ignore"):
        sizes_by_digits = 10.0 ** (np.floor(np.log10(sizes)) - digits + 1)
    return np.asarray(np.maximum(sizes_by_digits, 10.0**last_place))


def _printed_precision(texts: list[str]) -> tuple[int, int]:
    """Return the most significant digits in any text, and the lowest power of ten of any digit."""
    most_digits = 0
    last_place = 0
    for text in texts:
        try:
            _, digits, exponent = Decimal(text).as_tuple()
        except InvalidOperation:
            continue
        if isinstance(exponent, int):  # It is a letter for NaN and infinity.
            most_digits = max(most_digits, len(digits))
            last_place = min(last_place, exponent)
    return most_digits, last_place
