"""One run's fit, checked on the run's own past, which then answers for any plan."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from paceline._forecast.arguments import checked_curve
from paceline._forecast.bins import binned, too_short
from paceline._forecast.health import require_a_fall
from paceline._forecast.law import EVEN_ODDS, Law
from paceline._forecast.rates import Floats, RateAt, Rates
from paceline._forecast.refusals import NoForecastError
from paceline.forecasting import Forecast

_FURTHEST = 10  # The largest factor between the steps so far and those asked about.
_SAME_PEAK = 0.05  # A log's rows may miss the peak by a little.
_BACKTESTS = (0.5, 0.7)  # The shares of the run from which its latest loss is foretold.
_AVERAGED = 0.05  # The interval is for the mean of the losses over this last share of the run.
_SHOWN = 1 / 3  # Of a plan's drop: what the run must have shown, or the answer is a guess.
_SLIGHT_DROP = 0.1  # Of the peak.
_WIDEST = 10  # The factor between an interval's ends past which a long run is refused.
_LARGEST = 1e100
_DEVIATES = np.array([NormalDist().inv_cdf((i + 0.5) / 40) for i in range(40)])


class Band(NamedTuple):
    steps: Floats
    low: Floats
    loss: Floats
    high: Floats


class Forecaster:
    def __init__(self, steps: Any, losses: Any, used: RateAt, by: float = 1) -> None:
        steps, losses = checked_curve(steps, losses)
        is_finite = np.abs(losses) < _LARGEST
        if not is_finite[-1:].all():
            raise NoForecastError(f"the run has diverged. Its last loss is {losses[-1]:g}")
        steps, losses = steps[is_finite], losses[is_finite]
        if not steps.any():
            raise too_short(0)
        self._now = float(steps[-1])
        self._used = Rates(used, self._now, "used", by)
        self.peak = self._used.peak
        bins = binned(steps, losses, self._used)
        require_a_fall(bins, self._used, float(np.median(losses[: len(losses) // 100 + 1])))
        self._bins = bins.without_spikes()
        self._law = Law(self._bins, self._used)
        surprises = (self._surprise(steps, losses, share) for share in _BACKTESTS)
        self._widening = float(np.sqrt(1 + max(surprises)))

    def forecast(self, plan: RateAt, total: float) -> Forecast:
        rates = self._rates_of(plan, total)
        _, low, loss, high = (each.item() for each in self._band(rates, np.array([total], float)))
        if high > _WIDEST * low and (updates := self._now / self._used.by) > EVEN_ODDS:
            raise NoForecastError(
                f"the losses are unlike those of a run of {updates:,.0f} updates, and the interval "
                f"would be {low:.3g} to {high:.3g}. If the steps count tokens or samples, give "
                "pace.forecast the number in one update as by=, or log the updates"
            )
        shown = 1 - self._used.share(self._bins.steps).min()
        asked = 1 - rates.share(np.array(total))
        return Forecast(loss, low, high, bool(asked > max(shown / _SHOWN, shown + _SLIGHT_DROP)))

    def band(self, plan: RateAt, total: float, count: int = 80) -> Band:
        """The way to the forecast, from the run's last step if that is earlier."""
        start = self._now if total > self._now else 0.8 * total
        return self._band(self._rates_of(plan, total), np.linspace(start, total, count))

    def _rates_of(self, plan: RateAt, total: float) -> Rates:
        if total > _FURTHEST * self._now:
            raise NoForecastError(
                f"the run is too short for step {total:,.0f}. A forecast reaches {_FURTHEST} times "
                f"the steps so far, which is {_FURTHEST * self._now:,.0f}"
            )
        if _FURTHEST * total < self._now:
            raise NoForecastError(
                f"step {total:,.0f} is too early. A forecast reaches back to step "
                f"{self._now / _FURTHEST:,.0f}"
            )
        rates = Rates(plan, total, "plan", self._used.by)
        if abs(rates.peak / self.peak - 1) > _SAME_PEAK:
            raise NoForecastError(
                f"the plan has another peak rate, {rates.peak:.3g}, than the run so far, "
                f"{self.peak:.3g}. A run at one peak does not show what another would give"
            )
        return rates

    def _band(self, rates: Rates, steps: Floats) -> Band:
        means, variances = self._law.at(rates, steps)
        bins = self._bins
        per_step = bins.counts[1:].sum() / (bins.steps[-1] - bins.steps[0])
        noise = np.median(bins.noise**2 * bins.counts) / np.maximum(_AVERAGED * steps * per_step, 1)
        # The widening is for the law's error, so the noise is first shrunk by as much.
        samples = means + np.sqrt(variances + noise / self._widening**2) * _DEVIATES[:, None, None]
        quantiles = np.quantile(samples, [0.05, 0.5, 0.95], axis=(0, 1))
        levels = quantiles[1] + self._widening * (quantiles - quantiles[1])
        return Band(steps, *np.exp(np.minimum(levels, np.log(_LARGEST))))

    def _surprise(self, steps: Floats, losses: Floats, share: float) -> float:
        """How badly that first share of the run foretells its latest losses.

        It is the squared error that noise does not explain, over the square that was expected.
        """
        end = np.searchsorted(steps, share * self._now, "right")
        try:
            earlier = binned(steps[:end], losses[:end], self._used).without_spikes()
        except NoForecastError:
            return 0
        latest = self._bins.latest()
        means, variances = Law(earlier, self._used).at(self._used, latest.steps)
        low, middle, high = np.quantile(means.mean(axis=1), [0.16, 0.5, 0.84])
        noise = np.mean(latest.noise**2) / len(latest.noise)
        expected = ((high - low) / 2) ** 2 + np.median(variances) + noise
        return float(max((latest.levels.mean() - middle) ** 2 - 2 * noise, 0) / expected)
