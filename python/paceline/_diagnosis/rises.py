"""Whether a curve ends clearly worse than its best. `_measure_rise` is the test for that.

It is applied at two resolutions. Evaluations are few and precise, so they are compared one by one.
A training loss is long and noisy, so its bins are compared. A "rise" is a change for the worse,
also for a metric in which higher is better.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from paceline._diagnosis.bins import (
    FEWEST_BINS,
    WARMED_UP_SHARE,
    bin_counts,
    bin_means,
    deviations_of_difference,
    estimate_noise,
    even_bin_starts,
    first_binned_index,
    latest_bin_count,
    split_at_rate_changes,
    window_medians,
)
from paceline._diagnosis.curve import Curve, Floats, clip_huge

# An earlier value counts as the best only if its rate was at least this share of the present one.
_COMPARABLE_RATE = 0.9
_LEAST_RISE = 0.01  # As a share of the best level.

_LATEST_EVALUATIONS = 3  # This many must all be worse, since a single one may be a fluke.
_EVALUATION_DEVIATIONS = 4  # How far they must have risen, in standard deviations of the noise.

# How far the latest bins must have risen, in standard errors. It is more than the usual 3, since
# the lowest of many windows is partly luck.
_WINDOW_STANDARD_ERRORS = 4.5
# The last bin counts by itself if it has risen by this many deviations, and by this share.
_JUMP_DEVIATIONS = 6
_LEAST_JUMP = 0.2


class Rise(NamedTuple):
    """How a curve has got worse. The values are in the curve's own units and sign."""

    best_step: float
    best_value: float
    latest_value: float


class _Levels(NamedTuple):
    """A curve in the form in which it is compared. Lower levels are better."""

    levels: Floats
    noise: float  # The standard deviation of one level.
    sign: int  # The curve's.
    is_logarithmic: bool  # Whether the levels are the logarithms of the values.

    def to_value(self, level: float) -> float:
        return float(self.sign * (np.exp(level) if self.is_logarithmic else level))


class _Comparison(NamedTuple):
    """Which levels are compared with the best, and how far above it they must be."""

    latest_count: int
    deviations: float  # In standard deviations of one level.
    least_share: float  # As a share of the best level.
    every_level: bool = False  # Whether each must be worse, as well as their median.


def find_rise_in_evaluations(curve: Curve, rates: Floats) -> Rise | None:
    """Return the rise, if the latest evaluations are all clearly worse than the best one.

    Args:
        curve: Finite values of a validation metric.
        rates: The learning rate at each of them.
    """
    levels = clip_huge(curve.sign * curve.values)
    if len(levels) == 0:
        return None
    best = _index_of_best(levels, _is_comparable(rates, rates[-1]))
    if len(levels) - best <= _LATEST_EVALUATIONS:
        return None

    recent = levels[best // 2 :]  # The steep fall before this would be mistaken for noise.
    noise = float(estimate_noise(recent, np.ones(len(recent)))[0])
    # The best of many values is partly luck, which its neighbours do not share.
    best_level = float(np.median(levels[max(best - 1, 0) : best + 2]))
    return _measure_rise(
        _Levels(levels, noise, curve.sign, is_logarithmic=False),
        curve.step(best),
        best_level,
        _Comparison(_LATEST_EVALUATIONS, _EVALUATION_DEVIATIONS, _LEAST_RISE, every_level=True),
    )


def find_rise_in_bins(curve: Curve, rates: Floats) -> Rise | None:
    """Return the rise, if the latest bins are clearly worse than the best, or the last has jumped.

    Args:
        curve: Any curve with at least one value. Values that are not finite are left out.
        rates: The learning rate at each value, as a share of its peak.
    """
    binned = _bin_curve(curve, rates)
    if binned is None:
        return None
    steps, levels, bin_rates = binned

    width = latest_bin_count(len(steps))
    medians = window_medians(levels.levels, width)
    lowest_rates = sliding_window_view(bin_rates, width).min(axis=1)
    best = _index_of_best(medians, _is_comparable(lowest_rates, bin_rates[-width:].max()))

    jump = _Comparison(1, _JUMP_DEVIATIONS, _LEAST_JUMP)
    deviations = deviations_of_difference(_WINDOW_STANDARD_ERRORS, width)
    lasting_rise = _Comparison(width, deviations, _LEAST_RISE)
    for comparison in (jump, lasting_rise):
        rise = _measure_rise(levels, float(steps[best + width // 2]), medians[best], comparison)
        if rise is not None:
            return rise
    return None


def _measure_rise(
    curve: _Levels, best_step: float, best_level: float, comparison: _Comparison
) -> Rise | None:
    """Return the rise, if it both stands out from the noise and is large enough to matter."""
    # A difference of logarithms is a share already.
    scale = 1 if curve.is_logarithmic else abs(best_level)
    margin = max(comparison.deviations * curve.noise, comparison.least_share * scale)
    latest = curve.levels[-comparison.latest_count :]
    latest_level = float(np.median(latest))
    if latest_level - best_level <= margin:
        return None
    if comparison.every_level and latest.min() - best_level <= margin / 2:
        return None
    return Rise(best_step, curve.to_value(best_level), curve.to_value(latest_level))


def _is_comparable(rates: Floats, present_rate: float) -> NDArray[np.bool_]:
    """A lower loss at a lower rate, as in a dip or before a restart, is no sign of trouble."""
    return rates >= _COMPARABLE_RATE * present_rate


def _index_of_best(levels: Floats, is_comparable: NDArray[np.bool_]) -> int:
    """Return the index of the lowest comparable level, or of the last level if none is."""
    if not is_comparable.any():
        return len(levels) - 1
    return int(np.argmin(np.where(is_comparable, levels, np.inf)))


def _warmup_end_index(rates: Floats) -> int:
    """Return where the rate first nears the highest value that it has before its first fall."""
    falls = np.flatnonzero(rates[1:] < rates[:-1])
    rising = rates[: falls[0] + 1] if len(falls) > 0 else rates
    return int(np.argmax(rising >= WARMED_UP_SHARE * rising[-1]))


def _bin_curve(curve: Curve, rates: Floats) -> tuple[Floats, _Levels, Floats] | None:
    """Return the bins' mean steps, levels and mean rates, or None if there are too few bins."""
    warmup_end = curve.step(_warmup_end_index(rates))
    finite = curve.finite()
    if len(finite.values) < len(curve.values):
        rates = rates[np.isfinite(curve.values)]
    first = first_binned_index(finite.steps, warmup_end)
    steps = finite.steps[first:]
    starts = even_bin_starts(steps)
    if len(starts) < FEWEST_BINS:
        return None
    starts = split_at_rate_changes(starts, rates[first:])

    means = curve.sign * bin_means(clip_huge(finite.values[first:]), starts)
    # A positive loss may fall by orders of magnitude, and its noise falls with it.
    is_logarithmic = bool(means.min() > 0)
    levels = np.log(means) if is_logarithmic else means
    noise = float(np.median(estimate_noise(levels, bin_counts(starts, len(steps)))))
    return (
        bin_means(steps, starts),
        _Levels(levels, noise, curve.sign, is_logarithmic),
        bin_means(rates[first:], starts),
    )
