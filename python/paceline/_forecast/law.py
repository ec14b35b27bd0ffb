"""The law of docs/forecast.md, fitted by Bayesian linear regression on a grid of its forms."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._forecast.bins import Bins
from paceline._forecast.rates import PROGRESS_POWERS, Floats, Rates


class Normal(NamedTuple):
    mean: float
    deviation: float


class Prior(NamedTuple):
    """All of it speaks of the log of the loss."""

    log_alpha: Normal  # The power law's exponent.
    slope: Normal  # A: the fall as the progress grows by a factor of e.
    gain: Normal  # B: the fall as the rate drops to 0.
    walks: tuple[float, ...]  # How far it strays from the law as the step grows by a factor of e.
    misfit: float  # The law's own error, as a share of the fall that is still to come.


# Chosen on long runs of language models.
NARROW = Prior(Normal(-0.8, 0.3), Normal(0.045, 0.015), Normal(0.078, 0.02), (0.001,), 0.1)
# Chosen on small tasks of many kinds.
WIDE = Prior(Normal(-0.7, 0.8), Normal(0.05, 0.2), Normal(0.5, 0.6), (0.003, 0.012, 0.05, 0.2), 0.5)
# The evidence weighs the two. A run of this many updates starts with even odds, since a short,
# noisy run can look like a long one by chance.
EVEN_ODDS = 4000
_FLOOR = 0.001  # The least error of the law.
_ALPHA_DEVIATES = np.linspace(-2.5, 2.5, 11)
_DRAWS = 256
_LEAST_PROGRESS = 0.01  # As a share of that so far. The power law is infinite at 0.


class Mixture(NamedTuple):
    """Equally likely normal distributions of the log of the loss: a row each, a column a step."""

    means: Floats
    variances: Floats


class Law:
    """The posterior, given one run's bins."""

    def __init__(self, bins: Bins, used: Rates) -> None:
        odds = (bins.steps[-1] / used.by / EVEN_ODDS) ** 2
        seen = bins, used.progress(bins.steps), used.drop_effect(bins.steps)
        self._fits = [_Fit(NARROW, odds, *seen), _Fit(WIDE, 1, *seen)]
        log_weights = np.concatenate([fit.log_weights.ravel() for fit in self._fits])
        sums = np.cumsum(np.exp(log_weights - log_weights.max()))
        # Evenly spaced draws, so that the same run always gets the same answer.
        drawn = np.searchsorted(sums, (np.arange(_DRAWS) + 0.5) / _DRAWS * sums[-1])
        self._drawn = []
        for fit in self._fits:
            self._drawn.append(drawn[drawn < fit.log_weights.size])
            drawn = drawn[drawn >= fit.log_weights.size] - fit.log_weights.size

    def at(self, plan: Rates, steps: Floats) -> Mixture:
        progress, effect = plan.progress(steps), plan.drop_effect(steps)
        pairs = zip(self._fits, self._drawn, strict=True)
        parts = [fit.at(drawn, steps, progress, effect) for fit, drawn in pairs]
        return Mixture(*map(np.concatenate, zip(*parts, strict=True)))


class _Fit:
    """Under one prior: level = constant + A * power - B * effect + walk + noise.

    Arrays over the grid have the axes (walk, form of the power law, form of the drops' effect).
    """

    def __init__(
        self, prior: Prior, weight: float, bins: Bins, progress: Floats, effects: Floats
    ) -> None:
        self._misfit, self._steps, self._latest = prior.misfit, bins.steps, bins.levels[-1]
        self._alphas = np.exp(prior.log_alpha.mean + prior.log_alpha.deviation * _ALPHA_DEVIATES)
        self._walks = np.square(prior.walks)[:, None, None]
        self._progress_now = np.maximum(progress[:, -1:], np.finfo(float).tiny)
        self._power, self._effect = self._powers(progress), effects
        self._levels = levels = bins.levels - self._latest

        covariance = self._covariance(bins.steps) + np.diag(bins.noise**2)
        self._precision = np.linalg.inv(covariance)
        power, effect = self._power @ self._precision, self._effect @ self._precision
        # The normal equations of A and B. A is then kept from falling below 0.
        slope, gain = prior.slope, prior.gain
        aa = (power * self._power).sum(-1)[:, :, None] + slope.deviation**-2
        bb = (effect * self._effect).sum(-1)[:, None, :] + gain.deviation**-2
        ab = -power @ self._effect.T
        ay = slope.mean / slope.deviation**2 + (power @ levels)[:, :, None]
        by = gain.mean / gain.deviation**2 - (effect @ levels)[:, None, :]
        determinant = aa * bb - ab**2
        a = np.maximum((ay * bb - by * ab) / determinant, 0)
        b = (by - a * ab) / bb
        # Their means, their variances and their covariance.
        self._posterior = np.array([a, b, bb / determinant, aa / determinant, -ab / determinant])

        unfitted = levels @ self._precision @ levels + np.linalg.slogdet(covariance)[1]
        deviance = unfitted[:, None, None] - a * ay - b * by + np.log(determinant)
        deviance += sum((mean / spread) ** 2 + 2 * np.log(spread) for mean, spread in (slope, gain))
        deviance += np.tile(_ALPHA_DEVIATES**2, len(PROGRESS_POWERS))[:, None]
        self.log_weights: Floats = np.log(weight / len(prior.walks)) - deviance / 2

    def at(
        self, drawn: NDArray[np.intp], steps: Floats, progress: Floats, effect: Floats
    ) -> Mixture:
        """For the points of the grid that have those flat indices."""
        walk, power_form, effect_form = np.unravel_index(drawn, self.log_weights.shape)
        a, b, a_variance, b_variance, covariance = self._posterior.reshape(5, -1, 1)[:, drawn]
        cross = self._covariance(steps)
        carried = self._precision @ cross  # How much of each bin's residual carries over.
        power = self._powers(progress)
        new_power = (power - self._power @ carried)[walk, power_form]
        new_effect = (effect - self._effect @ carried)[walk, effect_form]
        means = self._latest + (self._levels @ carried)[walk] + a * new_power - b * new_effect

        unconditioned = 1 + self._walks[:, 0] * np.abs(np.log(steps / self._steps[-1]))
        of_walk = (unconditioned - (cross * carried).sum(1))[walk]
        of_fit = a_variance * new_power**2 + b_variance * new_effect**2
        of_fit -= 2 * covariance * new_power * new_effect
        further_effect = np.maximum(effect - self._effect[:, -1:], 0)[effect_form]
        to_come = (a * np.minimum(power[power_form], 0)) ** 2 + (b * further_effect) ** 2
        return Mixture(means, of_walk + of_fit + self._misfit**2 * to_come + _FLOOR**2)

    def _powers(self, progress: Floats) -> Floats:
        """0 at the last bin, where each falls at a slope of 1 against the log of the progress."""
        alphas = self._alphas[:, None]
        logs = np.log(np.maximum(progress / self._progress_now, _LEAST_PROGRESS))
        powers = np.expm1(-alphas * logs[:, None, :]) / alphas
        return np.asarray(powers.reshape(-1, progress.shape[1]))

    def _covariance(self, steps: Floats) -> Floats:
        """Of the bins with those steps. The walk is 0 at the last bin. The 1 is the constant's."""
        ours, theirs = (np.log(each / self._steps[-1]) for each in (self._steps[:, None], steps))
        return np.asarray(1 + self._walks * (abs(ours) + abs(theirs) - abs(ours - theirs)) / 2)
