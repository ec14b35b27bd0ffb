"""A run's losses, reduced to a few dozen means of known noise."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline._forecast.rates import Floats, Rates
from paceline._forecast.refusals import NoForecastError

FEWEST = 8  # Bins that a fit needs.
SKIPPED = 0.2  # Of the steps so far. The law does not hold early in a run.
_BINS = 48
_RATE_STEP = 0.1  # A bin also ends where the rate has moved by this share of its peak.
_SPIKE = 4  # In deviations of the noise.
_LEAST_NOISE = 1e-4


class Bins(NamedTuple):
    steps: Floats
    levels: Floats  # The logarithms of the mean losses.
    noise: Floats  # The standard deviation of each level.
    counts: Floats

    def without_spikes(self) -> "Bins":
        """A steady fall equals its running median, so only what rose and came back is dropped."""
        medians = np.median(sliding_window_view(np.pad(self.levels, 2, "edge"), 5), axis=1)
        kept = self.levels - medians <= _SPIKE * self.noise
        return Bins(*(each[kept] for each in self))

    def latest(self) -> "Bins":
        """The last eighth, and at least two."""
        return Bins(*(each[-max(len(each) // 8, 2) :] for each in self))


def binned(steps: Floats, losses: Floats, rates: Rates) -> Bins:
    """Of the finite `losses` that follow the warm-up and the run's early part."""
    first = np.searchsorted(steps, max(SKIPPED * steps.max(initial=0), rates.warmup))
    steps, losses = steps[first:], losses[first:]
    edges = np.linspace(steps[0], steps[-1], _BINS + 1)[:-1] if len(steps) else steps
    starts = np.unique(np.searchsorted(steps, edges))
    if len(starts) < FEWEST:
        raise too_short(len(starts))
    moves = np.flatnonzero(np.diff(np.round(rates.share(steps) / _RATE_STEP))) + 1
    if len(moves) <= _BINS:  # Otherwise the rate cycles faster than the bins can follow.
        starts = np.union1d(starts, moves)
    counts = np.diff(starts, append=len(steps)).astype(np.float64)
    centres, means = (np.add.reduceat(each, starts) / counts for each in (steps, losses))
    if means.min() <= 0:
        raise NoForecastError(
            f"the law needs a loss above 0, and this one is {means.min():.4g} near step "
            f"{centres[means.argmin()]:,.0f}"
        )
    levels = np.log(means)
    return Bins(centres, levels, _noise_of(levels, counts), counts)


def too_short(count: int) -> NoForecastError:
    return NoForecastError(
        f"the run is too short. A forecast needs losses at {FEWEST} steps that are spread out "
        f"after its warm-up and its first fifth, and it has {count}"
    )


def _noise_of(levels: Floats, counts: Floats) -> Floats:
    """From second differences, which leave out the trend."""
    spreads = np.sqrt(1 / counts[:-2] + 4 / counts[1:-1] + 1 / counts[2:])
    # The median of a standard normal variable's size is 0.6745.
    of_one = np.median(np.abs(np.diff(levels, 2)) / spreads) / 0.6745
    return np.asarray(np.maximum(of_one / np.sqrt(counts), _LEAST_NOISE))
