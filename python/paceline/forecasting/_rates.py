"""What the law needs to know of a schedule: its progress, and the effect of its drops."""

from collections.abc import Callable

import numpy as np

from paceline._diagnosis.bins import WARMED_UP_SHARE
from paceline._diagnosis.curve import Floats

RateFunction = Callable[[Floats], Floats]  # It gives the learning rate at each of some steps.

# The law is averaged over every combination of these. `_law` has its formula.
PROGRESS_POWERS = np.array([0.5, 0.75, 1])  # r
_DROP_POWERS = np.array([0.5, 0.7, 0.9])  # p
_RESPONSE_TIMES = np.array([3, 10, 30])  # T
_RESPONSE_POWERS = np.array([0.3, 0.5])  # beta

_SAMPLE_COUNT = 4096
_DROP_GROUP_COUNT = 256  # A smooth decay's many small drops are merged into this many.


class SampledSchedule:
    """A schedule from step 0 to step `end`, sampled as shares of its peak.

    Args:
        rate_at: The schedule.
        end: The last step that will be asked about.
        name: The name of the argument that gave the schedule, for messages.
        steps_per_update: More than 1 if the steps count tokens or samples.

    Attributes:
        peak: The highest rate.
        warmup_end: The step at which the rate first stops rising near its peak.
    """

    def __init__(
        self, rate_at: RateFunction, end: float, name: str, steps_per_update: float = 1
    ) -> None:
        self.steps_per_update = steps_per_update
        # The samples are denser at the start, so that they follow a short warm-up.
        self._steps = end * np.linspace(0, 1, _SAMPLE_COUNT + 1) ** 2
        rates = _checked_rates(rate_at, self._steps, name)
        self.peak = float(rates.max())
        self._shares = rates / self.peak

        # A later peak, as of a restart, may be sampled a little higher than the first.
        is_near_peak = self._shares >= WARMED_UP_SHARE
        has_stopped_rising = np.diff(self._shares, append=0) <= 0
        warmup_index = int(np.argmax(is_near_peak & has_stopped_rising))
        self.warmup_end = float(self._steps[warmup_index])

        self._progress = [self._integrate(self._shares**power) for power in PROGRESS_POWERS]
        # The lag after a drop is measured by the sum of the shares over the updates since.
        self._share_sums = self._integrate(self._shares) / steps_per_update
        self._drops, self._share_sums_at_drops = self._group_drops(warmup_index)

    def share_of_peak(self, steps: Floats) -> Floats:
        """Return the rate at each step, as a share of the peak."""
        return np.asarray(np.interp(steps, self._steps, self._shares))

    def progress(self, steps: Floats) -> Floats:
        """Return S of the law, with a row for each progress power and a column for each step."""
        return np.array([np.interp(steps, self._steps, sums) for sums in self._progress])

    def drop_effect(self, steps: Floats) -> Floats:
        """Return D of the law: the part of the rate's drops that has taken effect.

        It has a row for each combination of beta, T and p, and a column for each step.
        """
        share_sums = np.interp(steps, self._steps, self._share_sums)
        lags = np.maximum(share_sums - self._share_sums_at_drops[:, None], 0)
        # These two lines are 1 - (1 + lag / T)**-beta, with the axes (beta, T, drop, step).
        log_lags = np.log1p(lags / _RESPONSE_TIMES[:, None, None])
        responses = -np.expm1(-_RESPONSE_POWERS[:, None, None, None] * log_lags)
        return np.asarray((self._drops @ responses).reshape(-1, len(steps)))

    def _integrate(self, values: Floats) -> Floats:
        """Return the integral from step 0 up to each sample, by the trapezoid rule."""
        areas = (values[1:] + values[:-1]) / 2 * np.diff(self._steps)
        return np.append(0, np.cumsum(areas))

    def _group_drops(self, warmup_index: int) -> tuple[Floats, Floats]:
        """Merge the drops after the warm-up into groups of about equal size.

        Returns:
            The groups' drops, with a row for each of `_DROP_POWERS`, and the sum of the shares up
            to each group. A rise of the rate is a negative drop.
        """
        drops = -np.diff(self._shares[warmup_index:] ** _DROP_POWERS[:, None])
        share_sums = self._share_sums[warmup_index:]
        midpoints = (share_sums[:-1] + share_sums[1:]) / 2
        has_moved = drops[0] != 0
        drops = drops[:, has_moved]
        midpoints = midpoints[has_moved]
        if not has_moved.any():
            return drops, midpoints

        sizes = np.abs(drops[0])
        groups = np.floor(np.cumsum(sizes) / sizes.sum() * _DROP_GROUP_COUNT)
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        centres = np.add.reduceat(midpoints * sizes, starts) / np.add.reduceat(sizes, starts)
        return np.add.reduceat(drops, starts, axis=1), centres


def _checked_rates(rate_at: RateFunction, steps: Floats, name: str) -> Floats:
    rates = rate_at(steps)
    is_invalid = ~(np.isfinite(rates) & (rates >= 0))
    if is_invalid.any():
        raise ValueError(
            f"forecast: {name} must give finite rates of 0 or more, got "
            f"{rates[is_invalid][0]:g} at step {steps[is_invalid][0]:,.0f}"
        )
    if rates.max() == 0:
        raise ValueError(f"forecast: {name} must give a rate above 0, got only zeros")
    return rates
