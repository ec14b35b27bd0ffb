"""How soon does Plateau notice that a generated curve has stopped falling?

Beside Plateau is a Trend that was tuned for each kind of curve, and so has the advantage of knowing
when that kind flattens. Everything is seeded.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from curves import NOISES, flattening
from delay_scores import (
    MAX_FALSE_ALARMS,
    TrendSettings,
    best_settings,
    first_firing,
    score,
    trend_firings,
)
from tables import Row

import paceline as pace


class Size(NamedTuple):
    flat_from: int  # The step at which the curves stop falling.
    length: int
    tuning_curves: int  # How many curves the Trend is tuned on.
    test_curves: int  # How many other curves both rules are scored on.


SIZES = [
    Size(300, 1200, 300, 1000),
    Size(1000, 3000, 200, 1000),
    Size(3000, 6000, 100, 500),
    Size(10_000, 16_000, 50, 300),
    Size(100_000, 150_000, 25, 100),
]
FALLS = [5, 20]  # How far the curves fall, in standard deviations of the noise.

# The Trends that are tried: WINDOWS_TRIED windows at each confidence.
CONFIDENCES = [0.51, 0.9]
WINDOWS_TRIED = 24

# The first few curves are enough to rule out most short windows, by their false alarms.
SCREENING_CURVES = 6
MAX_SCREENING_ALARMS = 2


def tune_trend(curves: np.ndarray, flat_from: int) -> TrendSettings:
    """The Trend with the least median delay on these curves, and few enough false alarms."""
    shortest_window = 4 * flat_from**0.4
    longest_window = 2 * flat_from
    windows = np.geomspace(shortest_window, longest_window, WINDOWS_TRIED).astype(int).tolist()

    trials = []
    for confidence in CONFIDENCES:
        for window in windows:
            settings = TrendSettings(window, confidence)
            if not passes_screening(curves, flat_from, settings):
                continue
            firings = trend_firings(curves, settings)
            trials.append((settings, firings))
            if score(firings, flat_from).false_alarms <= MAX_FALSE_ALARMS:
                break  # A longer window would only add delay.
    return best_settings(trials, flat_from, np.median)


def passes_screening(curves: np.ndarray, flat_from: int, settings: TrendSettings) -> bool:
    falling_parts = curves[:SCREENING_CURVES, :flat_from]
    false_alarms = (trend_firings(falling_parts, settings) < flat_from).sum()
    return false_alarms <= MAX_SCREENING_ALARMS


def plateau_firings(curves: np.ndarray) -> np.ndarray:
    return np.array([first_firing(pace.Plateau().scan(losses)) for losses in curves])


def score_cells(firings: np.ndarray, flat_from: int) -> tuple[str, str]:
    """The median delay as a share of `flat_from`, and the share of false alarms."""
    false_alarms, delay = score(firings, flat_from, np.median)
    return f"{delay / flat_from:.2f}", f"{false_alarms:.1%}"


def table() -> Iterator[Row]:
    plateau_titles = "Plateau's delay", "Plateau's false alarms"
    trend_titles = "Trend's delay", "Trend's false alarms", "Trend's window"
    yield "Noise", "Fall", "Falling steps", *plateau_titles, *trend_titles
    for noise, fall, size in itertools.product(NOISES, FALLS, SIZES):
        flat_from = size.flat_from
        tuning_curves = flattening(noise, fall, flat_from, size.length, size.tuning_curves, seed=0)
        test_curves = flattening(noise, fall, flat_from, size.length, size.test_curves, seed=1)
        trend = tune_trend(tuning_curves, flat_from)
        plateau_cells = score_cells(plateau_firings(test_curves), flat_from)
        trend_cells = score_cells(trend_firings(test_curves, trend), flat_from)
        yield noise, fall, flat_from, *plateau_cells, *trend_cells, trend.window
