"""When a `Trend` would have fired on a logged loss, and how much was still to gain then."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from paceline._core import MAX_WINDOW, Trend
from paceline._diagnosis import diagnose
from paceline._diagnosis.curve import Curve, Floats
from paceline._diagnosis.divergence import Episode
from paceline.logs._analysis.curves import DECAYED_SHARE

SMALLEST_WINDOW = 3  # `Trend` takes no smaller one.
_SMALLEST_DEFAULT_WINDOW = 5
_DEFAULT_WINDOW_COUNT = 7
_SMOOTHING_SHARE = 0.025  # The loss is smoothed by a trailing mean over this share of the run.
_OPENING_SHARE = 0.05  # The fall over this first share of the run is not counted.
_SMALL_GAIN = 0.01  # A window is good if it fires with under this share of the fall left.


class WindowOutcome(NamedTuple):
    """What a `Trend` of one window did. The last three fields are about its first firing."""

    window: int
    plateaus: list[float]  # The logged steps at which it fires, started afresh after each.
    left_to_gain: float | None = None  # How much further the smoothed loss went on to fall.
    rate_share: float | None = None  # The rate, as a share of its peak.
    is_explained: bool = False  # Whether the rate had already decayed over that window.


class Replay(NamedTuple):
    """The outcomes of several windows on one curve."""

    outcomes: list[WindowOutcome]
    fall: float  # How far the smoothed loss falls after the run's opening.
    suggestion: WindowOutcome | None  # The smallest good window, unless the run diverged.
    divergence: Episode | None  # A divergence that lasts to the end.


def default_windows(count: int) -> list[int]:
    """Return the seven largest of 5, 10, 20, 50 and so on that fit twice in `count` values."""
    round_sizes = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]
    largest = min(count / 2, MAX_WINDOW)
    windows = [size for size in round_sizes if _SMALLEST_DEFAULT_WINDOW <= size <= largest]
    return windows[-_DEFAULT_WINDOW_COUNT:] or [SMALLEST_WINDOW]


def replay_windows(curve: Curve, windows: Iterable[int], rates: Floats | None) -> Replay:
    """Run a `Trend` of each window over the curve.

    Args:
        curve: The curve. Values that are not finite are left out, as a `Trend` passes over them.
        windows: The windows to try, in logged values.
        rates: The rate at each value, as a share of the peak, if known.
    """
    divergence = diagnose(curve, rates).lasting_divergence
    finite = curve.finite()
    losses = finite.sign * finite.values
    if len(losses) < SMALLEST_WINDOW:
        if divergence is None:
            raise ValueError(
                f"a replay needs at least {SMALLEST_WINDOW} finite values, got {len(losses)}"
            )
        outcomes = [WindowOutcome(window, plateaus=[]) for window in windows]
        return Replay(outcomes, fall=0.0, suggestion=None, divergence=divergence)

    span = max(round(len(losses) * _SMOOTHING_SHARE), 1)
    smoothed = trailing_mean(losses, span)
    lowest_to_come = np.minimum.accumulate(smoothed[::-1])[::-1]
    left_to_gain = smoothed - lowest_to_come
    # This is the first mean that lies wholly after the opening.
    fall = float(left_to_gain[int(len(losses) * _OPENING_SHARE) + span - 1])

    finite_rates = None if rates is None else rates[np.isfinite(curve.values)]
    loss_list = losses.tolist()
    outcomes = []
    for window in windows:
        firings = _find_firings(loss_list, window)
        outcome = WindowOutcome(window, finite.steps[firings].tolist())
        if firings:
            outcome = _describe_first_firing(outcome, firings[0], left_to_gain, finite_rates)
        outcomes.append(outcome)
    suggestion = _smallest_good_window(outcomes, fall) if divergence is None else None
    return Replay(outcomes, fall, suggestion, divergence)


def trailing_mean(values: Floats, size: int) -> Floats:
    """Return the mean of each value and the `size - 1` before it, or as many as there are.

    Sums are kept within blocks and never subtracted, so a huge spike leaves no rounding behind.
    """
    # The values are laid out in rows of `size`, after a row of zeros. Each window is then the head
    # of one row plus the tail of the row before.
    blocks = np.pad(values / size, (size, -len(values) % size)).reshape(-1, size)
    heads = np.cumsum(blocks[1:], axis=1)
    tails = np.cumsum(blocks[:-1, :0:-1], axis=1)[:, ::-1]
    means = (heads + np.pad(tails, ((0, 0), (0, 1)))).ravel()[: len(values)]
    counts = np.minimum(np.arange(1, len(values) + 1), size)
    return np.asarray(means * (size / counts))


def _find_firings(losses: list[float], window: int) -> list[int]:
    trend = Trend(window)
    firings = []
    for index, loss in enumerate(losses):
        if trend.update(loss):
            firings.append(index)
            trend.reset()
    return firings


def _describe_first_firing(
    outcome: WindowOutcome, index: int, left_to_gain: Floats, rates: Floats | None
) -> WindowOutcome:
    outcome = outcome._replace(left_to_gain=float(left_to_gain[index]))
    if rates is None:
        return outcome
    window_rates = rates[max(index + 1 - outcome.window, 0) : index + 1]
    # The peak so far is used, since a rate that is still warming up has not decayed.
    has_decayed = np.median(window_rates) < DECAYED_SHARE * rates[:index].max()
    return outcome._replace(rate_share=float(rates[index]), is_explained=bool(has_decayed))


def _smallest_good_window(outcomes: list[WindowOutcome], fall: float) -> WindowOutcome | None:
    for outcome in sorted(outcomes, key=lambda outcome: outcome.window):
        left = outcome.left_to_gain
        if left is not None and (left < _SMALL_GAIN * fall or left == 0):
            return outcome
    return None
