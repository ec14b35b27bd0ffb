"""Whether a run that has not diverged is still falling, is flat or is warming up."""

from typing import Literal, NamedTuple

import numpy as np

from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.trend import (
    CLEAR_CHANGE,
    Pace,
    block_medians,
    is_improving,
    latest_pace,
    whole_gain,
)

Verdict = Literal["falling", "flat", "warming up", "diverged", "dead"]

_BLOCK_COUNT = 8  # A stretch's noise is taken from the medians of this many blocks.
_CLEAR_DEVIATIONS = 4  # A gain is clear at this many standard deviations of those blocks.
_WORTHWHILE_GAIN = 0.01  # A gain after a plateau must be this share of the run's whole gain.
# For Gaussian noise, the standard deviation is this many times the median absolute deviation.
_DEVIATIONS_PER_MEDIAN = 1.48


class Progress(NamedTuple):
    """How a run is going. A run that has diverged or is dead has only a verdict."""

    verdict: Verdict
    pace: Pace | None = None
    plateau_at: float | None = None  # The first plateau that the run has not improved on.
    rate_share: float | None = None  # Of the peak: over the level stretch, or else at the end.


def judge_progress(
    curve: Curve, rates: Floats | None, plateaus: list[int], is_warming_up: bool
) -> Progress:
    """Judge a run that has not diverged and is not dead.

    Args:
        curve: The curve, which may hold values that are not finite.
        rates: The rate at each of its values, as a share of the peak, if known.
        plateaus: The indices at which `Plateau` fires.
        is_warming_up: Whether the rate has only risen, and still does.
    """
    pace = latest_pace(curve.finite())
    plateau = _first_lasting_plateau(curve, plateaus)
    if plateau is None and is_improving(curve, pace):
        return Progress("falling", pace, rate_share=None if rates is None else float(rates[-1]))
    return Progress(
        verdict="warming up" if is_warming_up else "flat",
        pace=pace,
        plateau_at=None if plateau is None else curve.step(plateau),
        rate_share=None if rates is None else _rate_while_flat(rates, plateau),
    )


def is_still_warming_up(rates: Floats) -> bool:
    """Whether the rate has only risen, and has done so within the last twentieth of the run."""
    latest = rates[-(len(rates) // 20 + 2) :]
    return bool(np.all(np.diff(rates) >= 0) and latest[-1] > latest[0])


def final_level(values: Floats) -> float:
    """Return the median of the last hundredth of these finite values."""
    return float(np.median(values[-(len(values) // 100 + 1) :]))


def has_learned(losses: Floats) -> bool:
    """Whether these finite losses are lower over their last half than they began, beyond noise."""
    blocks = block_medians(losses[len(losses) // 2 :], _BLOCK_COUNT)
    opening_level = np.median(losses[: len(losses) // 100 + 1])
    level = np.median(blocks)
    # The median of the deviations is used, so that one bad stretch does not count as noise.
    noise = _DEVIATIONS_PER_MEDIAN * np.median(abs(blocks - level))
    margin = max(_CLEAR_DEVIATIONS * noise, CLEAR_CHANGE * abs(opening_level))
    return bool(opening_level - level > margin)


def _first_lasting_plateau(curve: Curve, plateaus: list[int]) -> int | None:
    """Return the first of the plateaus' indices that the run has not improved on since."""
    finite = curve.finite()
    finite_counts = np.cumsum(np.isfinite(curve.values))
    for index in plateaus:
        if not _has_left_plateau(finite, int(finite_counts[index]) - 1):
            return index
    return None


def _has_left_plateau(curve: Curve, index: int) -> bool:
    """Whether a finite curve ends clearly better than the level stretch that ends at `index`."""
    values = curve.sign * curve.values
    stretch = _level_stretch(values, index)
    blocks = block_medians(stretch, _BLOCK_COUNT)
    last_block = values[-(len(stretch) // _BLOCK_COUNT + 1) :]
    gain = np.median(blocks) - np.median(last_block)
    return bool(gain > max(_CLEAR_DEVIATIONS * blocks.std(), _WORTHWHILE_GAIN * whole_gain(curve)))


def _rate_while_flat(rates: Floats, plateau: int | None) -> float:
    """A plateau is known only some time after it begins, and the rate may have fallen meanwhile."""
    if plateau is None:
        return float(np.median(rates[len(rates) // 2 :]))
    return float(np.median(_level_stretch(rates, plateau)))


def _level_stretch(values: Floats, plateau: int) -> Floats:
    """Return the last quarter of the values up to the index at which `Plateau` fired."""
    return values[3 * plateau // 4 : plateau + 1]
