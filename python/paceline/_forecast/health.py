"""Whether a run's loss is falling, as the law assumes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline._forecast.bins import Bins
from paceline._forecast.rates import Rates
from paceline._forecast.refusals import NoForecastError

_CLEAR = 3  # In standard errors.
_LUCK = 1.5  # The lowest of many levels is partly luck, so it must clear a margin this much wider.
_WORSE = 0.01  # In the log of the loss: the least lasting rise that counts.
_BLOW_UP = 0.2  # The same, for the last bin alone.
_COLLAPSE = 0.25  # Of the run's whole fall.


def require_a_fall(bins: Bins, used: Rates, opening: float) -> None:
    """`opening` is the loss at the run's start."""
    latest = bins.latest()
    size = len(latest.steps)
    levels = np.median(sliding_window_view(bins.levels, size), axis=1)
    noise = float(np.median(bins.noise))
    margin = _CLEAR * noise * np.sqrt(2 / size)
    # A lower loss at a lower rate, as in a dip or before a restart, is no sign of trouble.
    shares = sliding_window_view(used.share(bins.steps), size).min(axis=1)
    is_comparable = shares >= 0.9 * used.share(latest.steps).max()
    best = int(np.argmin(np.where(is_comparable, levels, np.inf))) if is_comparable.any() else -1

    has_blown_up = bins.levels[-1] - levels[best] > max(2 * _CLEAR * noise, _BLOW_UP)
    lowest, now = np.exp([levels[best], bins.levels[-1] if has_blown_up else levels[-1]])
    if has_blown_up or levels[-1] - levels[best] > max(_LUCK * margin, _WORSE):
        trouble = (
            "has diverged, or is overfitting badly"
            if now - lowest > _COLLAPSE * (opening - lowest)
            else "is overfitting, or has had a setback"
        )
        raise NoForecastError(
            f"the run {trouble}. Its loss has risen from {lowest:.4g}, near step "
            f"{bins.steps[best + size // 2]:,.0f}, to {now:.4g}"
        )
    if levels[0] - levels[-1] <= margin and levels[0] - levels.min() <= _LUCK * margin:
        raise NoForecastError(
            f"the loss does not fall. It has been near {now:.4g} since step {bins.steps[0]:,.0f}"
        )
