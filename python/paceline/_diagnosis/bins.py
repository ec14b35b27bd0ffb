"""Averaging a curve into a few dozen bins, and estimating their noise.

The diagnosis looks for a setback in these bins, and the forecast fits its law to them.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline._diagnosis.curve import Floats, Indices, Steps

# The share of the steps so far that is left out of the bins. A loss falls steeply at first, and
# does not yet follow the forecast's law.
EARLY_SHARE = 0.2
FEWEST_BINS = 8  # With fewer, neither the noise nor a fit can be trusted.
WARMED_UP_SHARE = 0.98  # A warm-up has ended when the rate reaches this share of its peak.

_BIN_COUNT = 48
_RATE_RESOLUTION = 0.1  # A bin also ends where the rate has moved by this share of its peak.
_MEDIAN_ABSOLUTE_NORMAL = 0.6745  # The median of |x|, where x is a standard normal variable.


def first_binned_index(steps: Steps, warmup_end: float) -> int:
    """Return the index of the first step after both the warm-up and the run's early part."""
    first_step = max(EARLY_SHARE * steps.max(initial=0), warmup_end)
    return int(np.searchsorted(steps, first_step))


def even_bin_starts(steps: Steps) -> Indices:
    """Return the index at which each bin starts, for bins of equal width. None of them is empty."""
    if len(steps) == 0:
        return np.zeros(0, np.intp)
    edges = np.linspace(steps[0], steps[-1], _BIN_COUNT + 1)[:-1]
    return np.unique(np.searchsorted(steps, edges))


def split_at_rate_changes(starts: Indices, rates: Floats) -> Indices:
    """Start a new bin wherever the rate has moved. `rates` are shares of the peak, one per step."""
    changes = np.flatnonzero(np.diff(np.round(rates / _RATE_RESOLUTION))) + 1
    if len(changes) > _BIN_COUNT:  # The rate cycles faster than the bins can follow.
        return starts
    return np.union1d(starts, changes)


def bin_counts(starts: Indices, length: int) -> Floats:
    """Return how many of `length` values fall into each bin."""
    return np.diff(starts, append=length).astype(np.float64)


def bin_means(values: Steps | Floats, starts: Indices) -> Floats:
    """Return the mean of the values in each bin."""
    return np.asarray(np.add.reduceat(values, starts) / bin_counts(starts, len(values)))


def estimate_noise(levels: Floats, counts: Floats) -> Floats:
    """Return the standard deviation of each level, which is a mean of `counts` values.

    The estimate comes from second differences, since those leave out the trend.
    """
    # A second difference weighs three levels by 1, -2 and 1.
    spreads = np.sqrt(1 / counts[:-2] + 4 / counts[1:-1] + 1 / counts[2:])
    noise_of_a_value = np.median(np.abs(np.diff(levels, 2)) / spreads) / _MEDIAN_ABSOLUTE_NORMAL
    return np.asarray(noise_of_a_value / np.sqrt(counts))


def latest_bin_count(count: int) -> int:
    """Return how many of `count` bins give a run's present level: an eighth, and at least two."""
    return max(count // 8, 2)


def window_medians(levels: Floats, width: int) -> Floats:
    """Return the median of every run of `width` consecutive levels."""
    return np.asarray(np.median(sliding_window_view(levels, width), axis=1))


def deviations_of_difference(standard_errors: float, width: int) -> float:
    """Convert standard errors of the gap between two windows into deviations of a single level."""
    return float(standard_errors * np.sqrt(2 / width))
