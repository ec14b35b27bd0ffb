"""Fitting the law to one run, checking it on the run's past, and answering for any plan.

The losses after the first fifth of the steps are averaged into about 48 bins, less any spike that
has passed. To check the fit, the first 50% and the first 70% of the run each forecast its latest
losses. If the worse one misses by z of its own deviations, the interval grows by sqrt(1 + z**2).
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from paceline._diagnosis import Diagnosis, diagnose
from paceline._diagnosis.curve import Curve, Floats
from paceline.forecasting._arguments import Numbers, checked_curve
from paceline.forecasting._bins import bin_losses, require_a_fall
from paceline.forecasting._law import FittedLaw
from paceline.forecasting._rates import RateFunction, SampledSchedule
from paceline.forecasting._refusals import (
    TOKENS_ADVICE,
    NoForecastError,
    TooUncertainError,
    setback_error,
    tokens_error,
    too_short_error,
)
from paceline.forecasting._result import Forecast

_LARGEST_LOSS = 1e100  # A larger loss could overflow in the fit, and is left out.
_FURTHEST_FACTOR = 10  # The largest factor between the steps so far and the step asked about.
_PEAK_TOLERANCE = 0.05  # Two peaks are the same within this share, as a log may miss the very peak.
_BACKTEST_SHARES = (0.5, 0.7)  # These first parts of the run each forecast its latest losses.
_AVERAGED_SHARE = 0.05  # The interval is for the mean of the losses over this last part of the run.
# An answer is a guess if the run has had under this share of the plan's drop of the rate, and the
# plan also goes lower by more than this share of the peak.
_LEAST_SHOWN_DROP = 1 / 3
_SLIGHT_DROP = 0.1
_WIDEST_INTERVAL = 3  # An interval whose ends are further apart than this factor decides nothing.
_MOST_UPDATES = 10**7  # A run with this many steps counts tokens or samples.
_MANY_UPDATES = 10**5  # With more steps than this, they may count tokens or samples.
_POOR_FIT_WIDENING = 2  # The law fits a run poorly if its past widens the interval this much.
_BAND_POINTS = 80
# Evenly spaced quantiles of the standard normal distribution, which stand in for random samples.
_NORMAL_SAMPLES = np.array([NormalDist().inv_cdf((index + 0.5) / 40) for index in range(40)])


class Band(NamedTuple):
    """The forecast and its 90% interval, at each of several steps."""

    steps: Floats
    low: Floats
    loss: Floats
    high: Floats


class Forecaster:
    """The law, fitted once to a run, which then forecasts its loss under any plan.

    Args:
        steps: The steps of the losses.
        losses: The losses so far.
        used: The schedule that gave them.
        by: The mean number of steps in an update, if the steps count tokens or samples.
        diagnosis: The diagnosis of these losses, if the caller has made it already.
        is_known_to_fall: Whether the caller has evidence that the loss falls, which noise may hide.

    Attributes:
        peak: The highest rate of the run so far.

    Raises:
        NoForecastError: If the law does not cover the run.
    """

    def __init__(
        self,
        steps: Numbers,
        losses: Numbers,
        used: RateFunction,
        *,
        by: float = 1,
        diagnosis: Diagnosis | None = None,
        is_known_to_fall: bool = False,
    ) -> None:
        all_steps, all_losses = checked_curve(steps, losses)
        if not all_steps.any():
            raise too_short_error(0)
        self._last_step = float(all_steps[-1])
        if self._last_step / by >= _MOST_UPDATES:
            raise tokens_error(self._last_step / by)
        self._used = SampledSchedule(used, self._last_step, "used", by)
        self.peak = self._used.peak

        if diagnosis is None:
            curve = Curve("loss", all_steps, all_losses, "steps", "min")
            diagnosis = diagnose(curve, self._used.share_of_peak(all_steps))
        _require_no_divergence(diagnosis, all_losses[-1])

        is_usable = np.abs(all_losses) < _LARGEST_LOSS
        if not is_usable[-1]:
            raise NoForecastError(
                f"the law needs a loss above 0 and under {_LARGEST_LOSS:g}, and the last one is "
                f"{all_losses[-1]:g}"
            )
        self._steps = all_steps[is_usable]
        self._losses = all_losses[is_usable]
        bins = bin_losses(self._steps, self._losses, self._used)
        if diagnosis.setback is not None:
            raise setback_error(diagnosis.setback)
        if not is_known_to_fall:
            require_a_fall(bins)

        self._bins = bins.without_spikes()
        self._law = FittedLaw(self._bins, self._used)
        # The interval is widened by a factor that grows with the law's error on the run's past.
        worst_error = max(self._backtest_error(share) for share in _BACKTEST_SHARES)
        self._widening = float(np.sqrt(1 + worst_error))

    def forecast(self, plan: RateFunction, total: float) -> Forecast:
        """Return the loss at step `total` under the plan, or raise NoForecastError."""
        schedule = self._sample_plan(plan, total)
        band = self._compute_band(schedule, np.array([total], float))
        low = band.low.item()
        high = band.high.item()
        if high > _WIDEST_INTERVAL * low:
            raise TooUncertainError(
                f"it is too uncertain to act on. The loss at step {total:,.0f} could be anywhere "
                f"from {low:.3g} to {high:.3g}, {self._cause_of_width(schedule, total)}"
            )
        return Forecast(band.loss.item(), low, high, self._is_guess(schedule, total))

    def band(self, plan: RateFunction, total: float) -> Band:
        """Return the forecasts from the run's last step to `total`, for a picture.

        If the run has passed `total`, they cover the last fifth before it.
        """
        start = self._last_step if total > self._last_step else 0.8 * total
        steps = np.linspace(start, total, _BAND_POINTS)
        return self._compute_band(self._sample_plan(plan, total), steps)

    def _cause_of_width(self, schedule: SampledSchedule, total: float) -> str:
        """Return the words for the largest of the factors that the interval's width has."""
        present_band = self._compute_band(self._used, np.array([self._last_step]))
        band = self._compute_band(schedule, np.array([total], float))
        # The widths are in the logarithm of the loss, and are those before the widening.
        noise_width = np.log(present_band.high / present_band.low).item() / self._widening
        width = np.log(band.high / band.low).item() / self._widening
        if self._widening >= _POOR_FIT_WIDENING:
            cause = "as the run's first part did not foretell its latest losses"
            if self._used.steps_per_update == 1 and self._last_step > _MANY_UPDATES:
                return f"{cause}. {TOKENS_ADVICE}"
            return cause
        if 2 * noise_width > width:
            return "as the loss is noisy. Log a mean over more batches, or a validation loss"
        if self._is_guess(schedule, total):
            return "as the run has not yet shown what a lower rate gains"
        return "as that step is far off for a loss that is changing so fast. Ask again later"

    def _is_guess(self, schedule: SampledSchedule, total: float) -> bool:
        shown_drop = 1 - self._used.share_of_peak(self._bins.steps).min()
        planned_drop = 1 - schedule.share_of_peak(np.array(total))
        return bool(planned_drop > max(shown_drop / _LEAST_SHOWN_DROP, shown_drop + _SLIGHT_DROP))

    def _sample_plan(self, plan: RateFunction, total: float) -> SampledSchedule:
        """Sample the plan up to `total`, or raise if the run cannot answer for it."""
        if total > _FURTHEST_FACTOR * self._last_step:
            raise NoForecastError(
                f"the run is too short for step {total:,.0f}. A forecast reaches "
                f"{_FURTHEST_FACTOR} times the steps so far, which is "
                f"{_FURTHEST_FACTOR * self._last_step:,.0f}"
            )
        if _FURTHEST_FACTOR * total < self._last_step:
            raise NoForecastError(
                f"step {total:,.0f} is too early. A forecast reaches back to step "
                f"{self._last_step / _FURTHEST_FACTOR:,.0f}"
            )
        schedule = SampledSchedule(plan, total, "plan", self._used.steps_per_update)
        if abs(schedule.peak / self.peak - 1) > _PEAK_TOLERANCE:
            raise NoForecastError(
                f"the plan has another peak rate, {schedule.peak:.3g}, than the run so far, "
                f"{self.peak:.3g}. A run at one peak does not show what another would give"
            )
        return schedule

    def _compute_band(self, schedule: SampledSchedule, steps: Floats) -> Band:
        means, variances = self._law.predict(schedule, steps)
        # The widening is meant for the law's error alone, so the noise is first shrunk by as much.
        deviations = np.sqrt(variances + self._noise_variance(steps) / self._widening**2)
        samples = means + deviations * _NORMAL_SAMPLES[:, None, None]
        quantiles = np.quantile(samples, [0.05, 0.5, 0.95], axis=(0, 1))
        medians = quantiles[1]
        levels = medians + self._widening * (quantiles - medians)
        low, loss, high = np.exp(np.minimum(levels, np.log(_LARGEST_LOSS)))
        return Band(steps, low, loss, high)

    def _noise_variance(self, steps: Floats) -> Floats:
        """Return the variance of the mean of the last losses, for a run that ends at each step."""
        bins = self._bins
        losses_per_step = bins.counts[1:].sum() / (bins.steps[-1] - bins.steps[0])
        averaged_counts = np.maximum(_AVERAGED_SHARE * steps * losses_per_step, 1)
        variance_of_a_loss = np.median(bins.noise**2 * bins.counts)
        return np.asarray(variance_of_a_loss / averaged_counts)

    def _backtest_error(self, share: float) -> float:
        """Return how badly that first share of the run forecasts its latest losses.

        It is the squared error that noise does not explain, over the square that was expected. It
        is 0 if that part of the run cannot be fitted.
        """
        end = np.searchsorted(self._steps, share * self._last_step, "right")
        try:
            earlier_bins = bin_losses(self._steps[:end], self._losses[:end], self._used)
        except NoForecastError:
            return 0
        latest = self._bins.latest()
        earlier_law = FittedLaw(earlier_bins.without_spikes(), self._used)
        means, variances = earlier_law.predict(self._used, latest.steps)

        # These quantiles are one standard deviation below and above the median.
        low, median, high = np.quantile(means.mean(axis=1), [0.16, 0.5, 0.84])
        noise_variance = np.mean(latest.noise**2) / len(latest.noise)
        expected_square = ((high - low) / 2) ** 2 + np.median(variances) + noise_variance
        unexplained_square = max((latest.levels.mean() - median) ** 2 - 2 * noise_variance, 0)
        return float(unexplained_square / expected_square)


def _require_no_divergence(diagnosis: Diagnosis, last_loss: float) -> None:
    divergence = diagnosis.lasting_divergence
    if divergence is None:
        return
    if abs(last_loss) < _LARGEST_LOSS:
        evidence = f"Its loss rose at step {divergence.onset:,.0f}, and has not come back"
    else:
        evidence = f"Its last loss is {last_loss:g}"
    raise NoForecastError(f"the run has diverged. {evidence}")
