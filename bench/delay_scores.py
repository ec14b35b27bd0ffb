"""Scoring a plateau rule on generated curves, by its false alarms and its delay.

A rule is judged on many curves that stop falling at the same step, `flat_from`. Its firings are an
array with the step of its first firing on each curve, or the curve's length if it never fired.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

import paceline as pace

# The most false alarms that a tuned rule may have, as a share of the curves. It leaves a margin, so
# that the share on fresh curves stays near 5%.
MAX_FALSE_ALARMS = 0.04

Average = Callable[[np.ndarray], float]
Settings = TypeVar("Settings", bound=tuple[float, ...])


class Score(NamedTuple):
    false_alarms: float  # The share of the curves on which it fired before they were flat.
    delay: float  # The average number of steps by which it was late on the other curves.


class TrendSettings(NamedTuple):
    window: int
    confidence: float


def first_firing(verdicts: np.ndarray) -> int:
    """The index of the first true verdict, or the number of verdicts if none is true."""
    return verdicts.argmax() if verdicts.any() else len(verdicts)


def trend_firings(curves: np.ndarray, settings: TrendSettings) -> np.ndarray:
    firings = []
    for losses in curves:
        trend = pace.Trend(settings.window, confidence=settings.confidence)
        firings.append(first_firing(trend.scan(losses)))
    return np.array(firings)


def score(firings: np.ndarray, flat_from: int, average: Average = np.mean) -> Score:
    true_alarms = firings[firings >= flat_from]
    false_alarms = 1 - len(true_alarms) / len(firings)
    if len(true_alarms) == 0:
        return Score(false_alarms, np.inf)
    return Score(false_alarms, average(true_alarms) - flat_from)


def best_settings(
    trials: Iterable[tuple[Settings, np.ndarray]], flat_from: int, average: Average = np.mean
) -> Settings:
    """The settings with the least delay, among those with few enough false alarms.

    Args:
        trials: Pairs of a rule's settings and its firings under them.
        flat_from: The step at which the curves stop falling.
        average: How the delays on the curves are averaged.
    """
    candidates = []
    for settings, firings in trials:
        false_alarms, delay = score(firings, flat_from, average)
        if false_alarms <= MAX_FALSE_ALARMS:
            candidates.append((delay, settings))
    _, settings = min(candidates)  # Of equal delays, the smallest settings win.
    return settings
