"""When a Trend would have fired on a logged loss, and how much was still to gain then."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._core import MAX_WINDOW, Trend
from paceline.logs._analysis.curves import DECAYED, Curve
from paceline.logs._analysis.firings import Episode, divergences_in

_SMOOTHING = 0.025  # Of the run.
_SETTLING = 0.05  # The share of the run whose fall is not counted.
_GOOD_ENOUGH = 0.01  # Of that fall.


class Outcome(NamedTuple):
    window: int
    plateaus: list[float]  # The logged steps at which it fires, started afresh after each.
    left_to_gain: float | None  # At the first of them.
    rate_share: float | None  # Of the rate's peak, at the first of them.
    is_explained: bool  # Whether the rate had already decayed over that window.


class Replay(NamedTuple):
    outcomes: list[Outcome]
    fall: float
    suggested: int | None
    smoothed: tuple[NDArray[Any], NDArray[np.float64]]
    divergence: Episode | None  # One that lasts to the end.

    @property
    def suggestion(self) -> Outcome | None:
        return next((each for each in self.outcomes if each.window == self.suggested), None)


def default_windows(count: int) -> list[int]:
    """The seven largest of 5, 10, 20, 50 and so on that fit twice in the run."""
    sizes = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]
    return [size for size in sizes if 5 <= size <= min(count / 2, MAX_WINDOW)][-7:] or [3]


def replay(curve: Curve, windows: Iterable[int], rates: NDArray[np.float64] | None) -> Replay:
    """`rates` are shares of the peak, one for each value."""
    finite = np.isfinite(curve.values)  # A Trend passes over the others.
    steps, losses = curve.steps[finite], curve.sign * curve.values[finite]
    episodes = divergences_in(curve, rates) if len(finite) else []
    divergence = next((each for each in episodes if not each.recovered), None)
    if len(losses) < 3:
        if divergence is None:
            raise ValueError(f"a replay needs at least 3 finite values, got {len(losses)}")
        unfired = [Outcome(window, [], None, None, False) for window in windows]
        return Replay(unfired, 0.0, None, (steps, curve.values[finite]), divergence)
    span = max(round(len(losses) * _SMOOTHING), 1)
    smoothed = trailing_mean(losses, span)
    to_gain = smoothed - np.minimum.accumulate(smoothed[::-1])[::-1]
    fall = float(to_gain[int(len(losses) * _SETTLING) + span - 1])
    values, outcomes = losses.tolist(), []
    for window in windows:
        fired = _firings(values, window)
        left = float(to_gain[fired[0]]) if fired else None
        share, is_explained = None, False
        if fired and rates is not None:
            watched = rates[finite][max(fired[0] + 1 - window, 0) : fired[0] + 1]
            share = float(watched[-1])
            # Against the peak so far, since a rate that is still warming up has not decayed.
            is_explained = bool(np.median(watched) < DECAYED * rates[finite][: fired[0]].max())
        outcomes.append(Outcome(window, steps[fired].tolist(), left, share, is_explained))
    good = [
        window
        for window, _, left, *_ in outcomes
        if left is not None and (left < _GOOD_ENOUGH * fall or left == 0)
    ]
    suggested = min(good, default=None) if divergence is None else None
    return Replay(outcomes, fall, suggested, (steps, curve.sign * smoothed), divergence)


def _firings(values: list[float], window: int) -> list[int]:
    trend, fired = Trend(window), []
    for i, value in enumerate(values):
        if trend.update(value):
            fired.append(i)
            trend.reset()
    return fired


def trailing_mean(values: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """Sums are kept within blocks, and never subtracted, so a huge spike leaves no trace."""
    blocks = np.pad(values / size, (size, -len(values) % size)).reshape(-1, size)
    tails = np.cumsum(blocks[:-1, :0:-1], axis=1)[:, ::-1]
    sums = np.cumsum(blocks[1:], axis=1) + np.pad(tails, ((0, 0), (0, 1)))
    counts = np.minimum(np.arange(1, len(values) + 1), size)
    return np.asarray(sums.ravel()[: len(values)] * (size / counts))
