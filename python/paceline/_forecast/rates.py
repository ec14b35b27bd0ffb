"""What the law needs to know of a schedule: its progress, and the effect of its drops."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
RateAt = Callable[[Floats], Floats]

# The law is averaged over these. docs/forecast.md names them r, p, T and beta.
PROGRESS_POWERS = np.array([0.5, 0.75, 1])
DROP_POWERS = np.array([0.5, 0.7, 0.9])
RESPONSE_TIMES = np.array([3, 10, 30])
RESPONSE_POWERS = np.array([0.3, 0.5])

_SAMPLES = 4096
_DROP_GROUPS = 256


class Rates:
    """A schedule over steps 0 to `end`, as shares of its peak. An update is `by` steps."""

    def __init__(self, rate_at: RateAt, end: float, name: str, by: float = 1) -> None:
        self.by = by
        self._steps = end * np.linspace(0, 1, _SAMPLES + 1) ** 2  # Close enough for a warm-up.
        rates = rate_at(self._steps)
        if (is_bad := ~(np.isfinite(rates) & (rates >= 0))).any():
            raise ValueError(
                f"forecast: {name} must give finite rates of 0 or more, got "
                f"{rates[is_bad][0]:g} at step {self._steps[is_bad][0]:,.0f}"
            )
        self.peak = float(rates.max())
        if self.peak == 0:
            raise ValueError(f"forecast: {name} must give a rate above 0, got only zeros")
        self._shares = rates / self.peak
        # A later peak, as of a restart, may be sampled a little higher than the first.
        warm = int(np.argmax((self._shares >= 0.98) & (np.diff(self._shares, append=0) <= 0)))
        self.warmup = float(self._steps[warm])
        self._sums = [self._summed(self._shares**power) for power in PROGRESS_POWERS]
        self._rate_sum = self._summed(self._shares) / by  # The lags are in updates.
        self._drops, self._drop_places = self._grouped_drops(warm)

    def share(self, steps: Floats) -> Floats:
        return np.asarray(np.interp(steps, self._steps, self._shares))

    def progress(self, steps: Floats) -> Floats:
        """The sum of the shares so far, with a row for each of `PROGRESS_POWERS`."""
        return np.array([np.interp(steps, self._steps, each) for each in self._sums])

    def drop_effect(self, steps: Floats) -> Floats:
        """The part of the drops that has taken effect, with a row for each form of response."""
        lags = np.interp(steps, self._steps, self._rate_sum) - self._drop_places[:, None]
        waited = np.log1p(np.maximum(lags, 0) / RESPONSE_TIMES[:, None, None])
        responses = -np.expm1(-RESPONSE_POWERS[:, None, None, None] * waited)
        return np.asarray((self._drops @ responses).reshape(-1, len(steps)))

    def _summed(self, values: Floats) -> Floats:
        return np.append(0, np.cumsum((values[1:] + values[:-1]) / 2 * np.diff(self._steps)))

    def _grouped_drops(self, warm: int) -> tuple[Floats, Floats]:
        """The drops after the warm-up, in groups of equal size, and the sum of shares at each."""
        drops = -np.diff(self._shares[warm:] ** DROP_POWERS[:, None])
        places = (self._rate_sum[warm:-1] + self._rate_sum[warm + 1 :]) / 2
        moves = drops[0] != 0
        drops, places = drops[:, moves], places[moves]
        if not moves.any():
            return drops, places
        sizes = np.abs(drops[0])
        groups = np.floor(np.cumsum(sizes) / sizes.sum() * _DROP_GROUPS)
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        centres = np.add.reduceat(places * sizes, starts) / np.add.reduceat(sizes, starts)
        return np.add.reduceat(drops, starts, axis=1), centres
