"""When a Trend would have fired on a logged loss, and how much was still to gain then."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._core import MAX_WINDOW, Trend

_SMOOTHING = 0.025  # Of the run.
_SETTLING = 0.05  # The share of the run whose fall is not counted.
_GOOD_ENOUGH = 0.01  # Of that fall.


class Outcome(NamedTuple):
    window: int
    plateaus: list[float]  # The logged steps at which it fires, started afresh after each.
    left_to_gain: float | None  # At the first of them.


class Replay(NamedTuple):
    outcomes: list[Outcome]
    fall: float
    suggested: int | None
    smoothed: tuple[NDArray[Any], NDArray[np.float64]]


def default_windows(count: int) -> list[int]:
    """The seven largest of 5, 10, 20, 50 and so on that fit twice in the run."""
    sizes = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]
    return [size for size in sizes if 5 <= size <= min(count / 2, MAX_WINDOW)][-7:] or [3]


def replay(steps: NDArray[Any], losses: NDArray[np.float64], windows: Iterable[int]) -> Replay:
    finite = np.isfinite(losses)
    steps, losses = steps[finite], losses[finite]  # A Trend passes over the others.
    if len(losses) < 3:
        raise ValueError(f"a replay needs at least 3 finite values, got {len(losses)}")
    span = max(round(len(losses) * _SMOOTHING), 1)
    smoothed = _trailing_mean(losses, span)
    to_gain = smoothed - np.minimum.accumulate(smoothed[::-1])[::-1]
    fall = float(to_gain[int(len(losses) * _SETTLING) + span - 1])
    values, outcomes = losses.tolist(), []
    for window in windows:
        fired = _firings(values, window)
        left = float(to_gain[fired[0]]) if fired else None
        outcomes.append(Outcome(window, steps[fired].tolist(), left))
    good = [
        window
        for window, _, left in outcomes
        if left is not None and (left < _GOOD_ENOUGH * fall or left == 0)
    ]
    return Replay(outcomes, fall, min(good, default=None), (steps, smoothed))


def _firings(values: list[float], window: int) -> list[int]:
    trend, fired = Trend(window), []
    for i, value in enumerate(values):
        if trend.update(value):
            fired.append(i)
            trend.reset()
    return fired


def _trailing_mean(values: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """Sums are kept within blocks, and never subtracted, so a huge spike leaves no trace."""
    blocks = np.pad(values / size, (size, -len(values) % size)).reshape(-1, size)
    tails = np.cumsum(blocks[:-1, :0:-1], axis=1)[:, ::-1]
    sums = np.cumsum(blocks[1:], axis=1) + np.pad(tails, ((0, 0), (0, 1)))
    counts = np.minimum(np.arange(1, len(values) + 1), size)
    return np.asarray(sums.ravel()[: len(values)] * (size / counts))
